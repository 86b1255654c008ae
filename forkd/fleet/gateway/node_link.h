#pragma once

#include <deque>

#include "base/async/notifier.h"
#include "base/error.h"
#include "forkd/fleet/gateway/members.h"

namespace forkd::fleet {

// The connection to a node broke, so nobody knows how far the call got.
class LinkLost : public Error {
 public:
  explicit LinkLost(const std::string& message) : Error(ErrorCode::unavailable, message) {}
};

// Throws LinkLost if the frame is malformed.
proto::Reply parse_reply(std::string_view frame);

class NodeCall;

// One client's connection to one node. It has the client's identity, and holds back no other client's streams.
//
// It borrows a TLS stream, which serves another link once the node has confirmed that it is done with this one.
class NodeLink {
 public:
  // Calls can start at once, and are sent when it has connected.
  static std::shared_ptr<NodeLink> open(const Members& members, NodePtr node);
  NodeLink(NodePtr node, std::unique_ptr<TlsStream> stream);
  NodeLink(const NodeLink&) = delete;
  NodeLink& operator=(const NodeLink&) = delete;
  ~NodeLink();

  bool lost() const { return lost_.has_value(); }
  void send_ignoring_replies(proto::Request request);
  // Says that the client has gone. The node then cancels its calls, and ends all that is tied to its connection.
  void close();

 private:
  friend class NodeCall;

  static Task<> run(std::shared_ptr<NodeLink> self, bool connected);
  Task<> read_replies();
  Task<> write_requests();
  void queue(const proto::Request& request);
  void deliver(std::string_view frame);
  void fail_calls(const std::string& reason);
  void lose(const std::string& reason);

  NodePtr node_;
  std::unique_ptr<TlsStream> stream_;  // It is null once the link has given it back.
  std::optional<LinkLost> lost_;
  uint64_t last_id_ = 0;
  std::map<uint64_t, NodeCall*> calls_;
  std::string outbox_;
  size_t unread_bytes_ = 0;  // The size of the replies that wait for their calls.
  Notifier queued_;
  Notifier room_made_;
};

// A call on a link. Destroying it cancels the call if that is still open.
class NodeCall {
 public:
  NodeCall(std::shared_ptr<NodeLink> link, proto::Request request);
  NodeCall(const NodeCall&) = delete;
  NodeCall& operator=(const NodeCall&) = delete;
  ~NodeCall();

  // An Error is a reply like any other. Throws LinkLost.
  Task<proto::Reply> next();
  // The same, but the reply is not parsed.
  Task<std::string> next_frame();
  // Returns all replies joined into one, or the Error that ended them.
  Task<proto::Reply> whole();
  // Continues the call. Waits while the node is behind.
  Task<> send(proto::Request request);
  // The call still gets a last reply.
  void cancel();

 private:
  friend class NodeLink;

  std::shared_ptr<NodeLink> link_;
  uint64_t id_;
  bool open_ = true;
  std::deque<std::string> frames_;
  Notifier changed_;
};

}  // namespace forkd::fleet
