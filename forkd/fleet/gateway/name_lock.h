#pragma once

#include "forkd/fleet/gateway/members.h"
#include "forkd/rpc/call.h"

namespace forkd::fleet {

// The right to give out a name that only one node may have. It is held in the ledger of each node that is up, so two
// gateways exclude each other as long as they reach one node in common.
class NameLock {
 public:
  NameLock(Members& members, uint64_t name) : members_(members), name_(name) {}
  NameLock(const NameLock&) = delete;
  NameLock& operator=(const NameLock&) = delete;
  ~NameLock() { release(); }

  // Waits for whoever has it, for as long as the call lasts.
  Task<> acquire(daemon::Call& call);
  // For when none of the nodes that `answered` has the name. Throws if another may. `what` names it in the error.
  void require_unused(const std::vector<NodePtr>& answered, std::string_view what) const;
  // Comes before the node is asked to take the name, so that the ledgers know of it whenever the node dies.
  Task<> assign_to(NodePtr node);
  // For when the node has said that it does not have the name.
  Task<> take_back_from(NodePtr node);

 private:
  using Ledgers = std::vector<std::shared_ptr<LedgerLink>>;

  // Returns false if one was busy.
  Task<bool> lock_in(Ledgers ledgers);
  // Drops the ledgers that do not answer.
  Task<> tell_all(proto::LedgerRequest request);
  void require_enough() const;
  void release();

  Members& members_;
  uint64_t name_;
  Ledgers held_;
  std::set<std::string> holders_;  // The nodes that may have the name.
};

}  // namespace forkd::fleet
