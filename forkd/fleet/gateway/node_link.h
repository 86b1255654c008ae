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

class NodeCall;

// One client's connection to one node. It has the client's identity, and holds back no other client's streams.
class NodeLink {
 public:
  // Calls can start at once, and are sent when it has connected.
  static std::shared_ptr<NodeLink> open(const Members& members, NodePtr node);
  NodeLink(const Members& members, NodePtr node);
  NodeLink(const NodeLink&) = delete;
  NodeLink& operator=(const NodeLink&) = delete;
  ~NodeLink();

  bool lost() const { return lost_.has_value(); }
  // For a request whose replies do not matter.
  void tell(proto::Request request);
  void close();

 private:
  friend class NodeCall;

  static Task<> run(std::shared_ptr<NodeLink> self);
  Task<> read_replies();
  Task<> write_requests();
  void queue(const proto::Request& request);
  void lose(const std::string& reason);

  NodePtr node_;
  TlsStream stream_;
  std::optional<LinkLost> lost_;
  uint64_t last_id_ = 0;
  std::map<uint64_t, NodeCall*> calls_;
  std::string outbox_;
  size_t unread_bytes_ = 0;  // Of replies that wait for their calls.
  Notifier queued_;
  Notifier room_made_;
};

// A call on a link, which is cancelled if this goes first.
class NodeCall {
 public:
  NodeCall(std::shared_ptr<NodeLink> link, proto::Request request);
  NodeCall(const NodeCall&) = delete;
  NodeCall& operator=(const NodeCall&) = delete;
  ~NodeCall();

  // An Error is a reply like any other. Throws LinkLost.
  Task<proto::Reply> next();
  // All replies as one, or the Error that ended them.
  Task<proto::Reply> whole();
  // Continues the call. Waits while the node is behind.
  Task<> send(proto::Request request);
  // A last reply still comes.
  void cancel();

 private:
  friend class NodeLink;

  std::shared_ptr<NodeLink> link_;
  uint64_t id_;
  bool open_ = true;
  std::deque<std::pair<proto::Reply, size_t>> replies_;  // Each with its cost.
  Notifier changed_;
};

}  // namespace forkd::fleet
