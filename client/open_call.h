#pragma once

#include "client/connection.h"

namespace forkd::client {

// One call, which is cancelled on scope exit unless its last reply has been taken. Its Error is thrown.
class OpenCall {
 public:
  OpenCall(Connection& connection, proto::Request request)
      : connection_(connection), id_(connection.start(std::move(request))) {}
  OpenCall(const OpenCall&) = delete;
  OpenCall& operator=(const OpenCall&) = delete;
  ~OpenCall();

  bool ended() const { return ended_; }
  // Returns its ID. The rest of the call is then the caller's business.
  uint64_t release() {
    ended_ = true;
    return id_;
  }

  // Continues the call.
  void send(proto::Request request);
  // The same for an upload, while no reply is due. A refusal does not wait for gigabytes that the daemon would drop.
  void upload(proto::Request request);

  proto::Reply receive();
  // Merges the remaining replies, which joins the parts of a list.
  proto::Reply receive_whole();

 private:
  void accept(const proto::Reply& reply);

  Connection& connection_;
  uint64_t id_;
  bool ended_ = false;
};

}  // namespace forkd::client
