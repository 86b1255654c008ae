#pragma once

#include "forkd/fleet/gateway/node_link.h"
#include "forkd/rpc/call.h"

namespace forkd::fleet {

struct Answer {
  NodePtr node;
  proto::Reply reply;
};

// A client of the gateway under one identity, with its links to the nodes that it has needed so far. The nodes check
// its credentials; the gateway only passes them on.
class Session : public std::enable_shared_from_this<Session> {
 public:
  // Without credentials it is an administrator, since only the gateway's own user can open the socket.
  Session(Members& members, std::optional<proto::AuthenticateRequest> credentials)
      : members_(members), credentials_(std::move(credentials)) {}

  Members& members() const { return members_; }
  std::shared_ptr<NodeLink> link_to(const NodePtr& node);
  void close();

  // A node's Status for this client. Throws if the credentials are wrong.
  Task<proto::Status> identity();
  // The same, but not asked again.
  Task<proto::Status> known_identity();

  // The whole reply, which may be an Error. Throws LinkLost.
  Task<proto::Reply> ask(NodePtr node, proto::Request request);
  // Leaves out the nodes that are lost meanwhile. Throws if that is all of them.
  Task<std::vector<Answer>> ask_all(std::vector<NodePtr> nodes, proto::Request request);
  // Passes the call on in both directions, but for the last reply, which it returns.
  Task<proto::Reply> relay(daemon::CallPtr call, NodePtr node, proto::Request request);

  // Where it has booted a sandbox. Its drafts are there, so its snapshots are looked for there first.
  NodePtr home;

 private:
  std::vector<NodePtr> nodes_that_know_it() const;

  Members& members_;
  std::optional<proto::AuthenticateRequest> credentials_;
  std::optional<proto::Status> identity_;
  std::map<NodePtr, std::shared_ptr<NodeLink>> links_;
  bool closed_ = false;
};

using SessionPtr = std::shared_ptr<Session>;

}  // namespace forkd::fleet
