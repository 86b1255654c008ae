#pragma once

#include "base/async/notifier.h"
#include "forkd/sandbox/lifecycle.h"

namespace forkd::daemon {

// Makes sandboxes, once there is room for them.
//
// If the call has ended by the time they are ready, nobody would learn their IDs, so they are dropped. With an
// idempotency key they stay, for the retry.
class Creator {
 public:
  static constexpr uint32_t max_count = 1000;

  Creator(Host& host, SandboxTable& table, SnapshotService& snapshots, Lifecycle& lifecycle)
      : host_(host), table_(table), snapshots_(snapshots), lifecycle_(lifecycle) {}

  // `answer` is called at the earliest moment, ahead of bookkeeping that the client need not wait for. From then
  // on create() returns without waiting for anything.
  using Answer = std::function<void(const std::vector<SandboxPtr>&)>;
  Task<> create(Call& call, Tenant& tenant, const proto::CreateRequest& request, Answer answer);
  Task<std::vector<SandboxPtr>> branch(Call& call, const Tenant& caller, const proto::BranchRequest& request);
  Task<SandboxPtr> boot(Call& call, Tenant& tenant, const proto::BootRequest& request);

  // Launches that are under way fail from now on.
  void close() { closed_ = true; }

 private:
  // The volumes of a sandbox that is being made.
  struct Share {
    std::string sandbox_id;
    volumes::Attachment volumes;
  };

  // One request, and the sandboxes that are being made for it.
  struct Order {
    // For leases and room together.
    Clock::time_point deadline() const { return began + checked_wait(at_once ? 0 : options.wait_ms()); }

    Call& call;
    Tenant& tenant;
    proto::SandboxOptions options;
    uint32_t count = 1;
    std::string snapshot_name;
    std::string branched_from;
    proto::Origin origin;
    pool::Purpose purpose = pool::Purpose::serve;
    bool at_once = false;
    Reservation room;
    std::vector<Share> shares;  // One for each sandbox, if they have volumes.
    Answer answer = [](const std::vector<SandboxPtr>&) {};
    Clock::time_point began = Clock::now();
    Clock::time_point admitted;
    std::vector<pool::Launched> launched;  // Not yet drafted.
    std::vector<SandboxPtr> drafts;        // In the journal, but not yet in the table.
  };

  Task<> lease_volumes(Order& order);
  Task<pool::SnapshotPtr> capture_parent(Order& order, SandboxPtr parent);
  static Task<> prepare(Order& order, size_t index, const pool::Launched& launched);
  Task<> admit(Order& order, uint32_t vcpus, uint64_t memory_bytes, uint64_t cache_bytes);
  Task<> create_anew(Order& order);
  Task<std::vector<SandboxPtr>> fork_all(Order& order, pool::SnapshotPtr snapshot);
  Task<> fork_one(Order& order, size_t index, pool::SnapshotPtr snapshot);
  void check_still_wanted(const Order& order) const;
  void draft(Order& order, const pool::Launched& launched, const pool::SnapshotPtr& base);
  Task<std::vector<SandboxPtr>> enrol(Order& order, pool::SnapshotPtr base);
  void drop_drafts(Order& order);

  Host& host_;
  SandboxTable& table_;
  SnapshotService& snapshots_;
  Lifecycle& lifecycle_;
  std::set<std::pair<const Tenant*, std::string>> keys_in_flight_;
  Notifier key_settled_;
  bool closed_ = false;
};

}  // namespace forkd::daemon
