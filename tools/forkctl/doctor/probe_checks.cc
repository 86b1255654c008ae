// The checks that need no Linux. bench/probe/commands.h describes the guest's commands.
#include <chrono>
#include <csignal>
#include <thread>

#include "base/units.h"
#include "tools/builder/builder.h"
#include "tools/forkctl/doctor/session.h"

namespace forkd::forkctl::self_test {
namespace {

constexpr uint64_t range_pages = 256;
constexpr uint64_t usual_memory_bytes = 256 * mib, hole_start = 3 * gib;

// A snapshot of a probe guest that has written to the start and the end of its memory, and across the hole.
class ProbeFamily {
 public:
  explicit ProbeFamily(Session& session, uint64_t memory_bytes = usual_memory_bytes) : session_(session) {
    const std::string id = session.own(builder::boot_probe(session.client(), {.memory_bytes = memory_bytes}));
    // The probe keeps the first 2 MiB to itself.
    const auto page_at = [](uint64_t offset) { return (offset - 2 * mib) / page_bytes; };
    firsts_ = {0, page_at(memory_bytes) - range_pages};
    if (memory_bytes > hole_start) firsts_.push_back(page_at(hole_start) - range_pages / 2);
    golden_sum = write(id, 0, 1);
    golden = session.commit(id);
    session.remove(id);
  }

  std::string sum(const std::string& id) {
    std::string sums;
    for (const uint64_t first : firsts_) sums += session_.output(id, {"checksum", cat(first), cat(range_pages)}) + ",";
    return sums;
  }

  // Writes to every fifth page, and to others each time, so that a clone reads from many layers. Returns the new sum.
  std::string change(const std::string& id) {
    constexpr uint64_t stride = 5;
    return write(id, writes_ % stride, stride);
  }

  std::string golden;
  std::string golden_sum;

 private:
  std::string write(const std::string& id, uint64_t offset, uint64_t stride) {
    const std::string before = sum(id);
    for (const uint64_t first : firsts_) {
      session_.output(id, {"write", cat(first + offset), cat(range_pages / stride), cat(++writes_), cat(stride)});
    }
    std::string after = sum(id);
    require_distinct({before, after}, "the checksums before and after a write");
    return after;
  }

  Session& session_;
  std::vector<uint64_t> firsts_;
  uint64_t writes_ = 0;
};

std::string check_fork(Session& session) {
  ProbeFamily family(session);
  for (int round = 0; round < 2; ++round) {
    require_same(family.sum(session.fork(family.golden)), family.golden_sum, "a fork's checksums");
  }
  return "forks have their snapshot's memory";
}

std::string check_branch(Session& session) {
  ProbeFamily family(session);
  const std::string parent = session.fork(family.golden), sum = family.change(parent);
  require_same(family.sum(session.branch(parent)), sum, "a branch's checksums");
  require_same(family.sum(parent), sum, "its parent's checksums");
  return "a branch has what its parent had written";
}

std::string check_commit(Session& session) {
  ProbeFamily family(session);
  const std::string parent = session.fork(family.golden), sum = family.change(parent);
  const std::string snapshot = session.commit(parent);
  family.change(parent);
  require_same(family.sum(session.fork(snapshot)), sum, "the checksums of a commit's fork");
  return "a snapshot has what was written before its commit, and nothing later";
}

std::string check_pause(Session& session) {
  ProbeFamily family(session);
  const std::string id = session.fork(family.golden);
  for (int round = 0; round < 2; ++round) {
    const std::string sum = family.change(id);
    session.client().pause(id);
    session.client().resume(id);
    require_same(family.sum(id), sum, "the checksums after a resume");
  }
  return "memory survives two pauses";
}

std::string check_generations(Session& session, uint64_t memory_bytes) {
  ProbeFamily family(session, memory_bytes);
  std::string id = session.fork(family.golden);
  require_same(family.sum(id), family.golden_sum, "a fork's checksums");
  for (int generation = 1; generation <= 3; ++generation) {
    std::string sum = family.change(id);
    session.remove(std::exchange(id, session.branch(id)));
    require_same(family.sum(id), sum, cat("the checksums after branch ", generation));

    sum = family.change(id);
    session.client().pause(id);
    session.client().resume(id);
    require_same(family.sum(id), sum, cat("the checksums after resume ", generation));

    sum = family.change(id);
    session.remove(std::exchange(id, session.fork(session.commit(id))));
    require_same(family.sum(id), sum, cat("the checksums after commit ", generation));
  }
  return cat("a guest of ", format_size(memory_bytes),
             " keeps its memory through three rounds of branch, pause and commit");
}

std::string check_isolation(Session& session) {
  ProbeFamily family(session);
  const std::string first = session.fork(family.golden);
  const std::vector ids{first, session.fork(family.golden), session.branch(first)};
  std::vector<std::string> sums;
  for (const std::string& id : ids) {
    require_same(family.sum(id), family.golden_sum, "a clone's checksums after others have written");
    sums.push_back(family.change(id));
  }
  for (size_t index = 0; index < ids.size(); ++index) {
    require_same(family.sum(ids[index]), sums[index], "a clone's checksums after all have written");
  }
  require_same(family.sum(session.fork(family.golden)), family.golden_sum, "a later fork's checksums");
  return "no clone's writes reach another clone or the snapshot";
}

void require_renewed(Session& session, const std::vector<std::string>& ids) {
  std::vector<std::string> digests;
  for (const std::string& id : ids) {
    const std::string identity = session.output(id, {"identity"});
    require_same(identity.substr(0, identity.find(' ')), id, "a clone's host name");
    digests.push_back(identity.substr(id.size()));
  }
  require_distinct(digests, "the digests of the clones' entropy");
}

std::string check_renewal(Session& session) {
  const ProbeFamily family(session);
  const std::string first = session.fork(family.golden);
  require_renewed(session, {first, session.fork(family.golden), session.branch(first), session.branch(first)});
  return "each fork and branch gets entropy and a name of its own";
}

// A pool outlives the connection, so signals wait until it has been removed.
class TemporaryPool {
 public:
  static constexpr uint32_t size = 2;

  TemporaryPool(client::Client& client, std::string snapshot_id) : client_(client), id_(std::move(snapshot_id)) {
    sigset_t all;
    ::sigfillset(&all);
    ::sigprocmask(SIG_BLOCK, &all, &old_mask_);
  }
  TemporaryPool(const TemporaryPool&) = delete;
  TemporaryPool& operator=(const TemporaryPool&) = delete;
  ~TemporaryPool() { ::sigprocmask(SIG_SETMASK, &old_mask_, nullptr); }

  void while_full(const std::function<void()>& action) {
    client_.set_pool(id_, size);
    try {
      wait_until_full();
      action();
    } catch (const Error&) {
      client_.remove_pool(id_);
      throw;
    }
    client_.remove_pool(id_);
  }

 private:
  void wait_until_full() {
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(30);
    for (;; std::this_thread::sleep_for(std::chrono::milliseconds(10))) {
      std::string problem;
      for (const proto::Pool& pool : client_.list_pools()) {
        if (pool.snapshot() != id_) continue;
        if (pool.parked() == size) return;
        problem = pool.last_error();
      }
      if (std::chrono::steady_clock::now() > deadline) fail(ErrorCode::timeout, "the pool does not fill: ", problem);
    }
  }

  client::Client& client_;
  std::string id_;
  sigset_t old_mask_{};
};

std::string check_pool(Session& session) {
  if (!session.client().status().admin()) throw Skip{"only an administrator can make a pool"};
  ProbeFamily family(session);
  std::vector<std::string> ids;
  TemporaryPool(session.client(), family.golden).while_full([&] {
    while (ids.size() < TemporaryPool::size) {
      const proto::Sandbox sandbox = session.create(family.golden);
      require_same(proto::Sandbox::Tier_Name(sandbox.tier()), "CLAIM", "the tier of a request to a full pool");
      ids.push_back(sandbox.id());
    }
  });
  for (const std::string& id : ids) {
    require_same(family.sum(id), family.golden_sum, "a claimed VM's checksums");
    family.change(id);
  }
  require_renewed(session, ids);
  return "VMs that were parked have the snapshot's memory, and entropy and names of their own";
}

}  // namespace

void check_with_probe(Session& session) {
  session.check("fork", [&] { return check_fork(session); });
  session.check("branch", [&] { return check_branch(session); });
  session.check("commit", [&] { return check_commit(session); });
  session.check("pause and resume", [&] { return check_pause(session); });
  session.check("generations", [&] { return check_generations(session, usual_memory_bytes); });
  session.check("memory above 3 GiB", [&] { return check_generations(session, hole_start + usual_memory_bytes); });
  session.check("isolation", [&] { return check_isolation(session); });
  session.check("renewal", [&] { return check_renewal(session); });
  session.check("pool", [&] { return check_pool(session); });
}

}  // namespace forkd::forkctl::self_test
