#pragma once

#include "base/frame.h"
#include "forkd/http/socket.h"
#include "proto/api.pb.h"

namespace forkd::http {

// A connection to the socket API, with one call at a time. Each request has its own, so a slow client holds back only
// its own stream, and the daemon cancels the call when the request is over.
class Link {
 public:
  Link(const Executor& executor, Fd fd) : socket_(executor, std::move(fd), "the daemon") {}

  // Must come first. Returns the tenant's name.
  Task<std::string> authenticate(const proto::AuthenticateRequest& credential);

  // Starts a call. Replies to earlier ones are dropped from now on.
  Task<> open(proto::Request request);
  // Continues it.
  Task<> send(proto::Request request);
  // These throw the daemon's errors. The first gives nothing at the deadline.
  Task<std::optional<proto::Reply>> next_by(Clock::time_point deadline);
  Task<proto::Reply> next();
  // For an answer that a guest can withhold.
  Task<proto::Reply> next_within(Clock::duration limit);
  // For a call with one reply, or with a SandboxList in parts.
  Task<proto::Reply> call(proto::Request request);
  // Throws ErrorCode::not_found for one that has ended.
  Task<proto::Sandbox> inspect(std::string id);

  void cut() { socket_.cut(); }

 private:
  Socket socket_;
  FrameDecoder decoder_;
  uint64_t call_ = 0;
};

// Whether it runs, or was paused for the host's own reasons and will wake as if it had not been.
bool seems_running(const proto::Sandbox& sandbox);

}  // namespace forkd::http
