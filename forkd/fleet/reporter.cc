#include "forkd/fleet/reporter.h"

#include "forkd/fleet/placement.h"
#include "proto/fleet.pb.h"

namespace forkd::fleet {
namespace {

// The newest, as many as fit in a frame. A gateway asks for any other name.
void add_snapshots(std::vector<proto::Snapshot> snapshots, proto::NodeReport& report) {
  constexpr size_t max_names = 10'000;
  std::ranges::sort(snapshots, std::greater(), &proto::Snapshot::created_unix_ns);
  for (const proto::Snapshot& snapshot : snapshots) {
    for (const std::string& name : snapshot.names()) {
      if (report.snapshots().size() < max_names) (*report.mutable_snapshots())[name] = snapshot.created_unix_ns();
    }
  }
}

}  // namespace

Task<> write_reports(daemon::Host& host, const daemon::SandboxTable& table, SharedBulletin bulletin) {
  // The others can all be busy for long, and a node that is silent counts as gone.
  Workers own_worker(1);
  for (;;) {
    proto::NodeReport report;
    co_await own_worker.run([&] { add_snapshots(host.store.list(), report); });
    report.set_name(host.settings.fleet.name);
    report.set_pulls(!host.settings.fleet.registries.empty());
    *report.mutable_status() = host.status();
    report.mutable_status()->set_sandboxes(table.living().size());
    for (const auto& [id, sandbox] : table.living()) ++(*report.mutable_sandboxes_by_tenant())[sandbox->tenant.name];
    host.pools.for_each_stock([&](const pool::WarmPool& pool, const pool::ParkedStock& stock) {
      // An automatic pool would draw the requests that keep it alive, and so fill one node while the others idle.
      if (pool.automatic()) return;
      (*report.mutable_parked())[parked_key(pool.setting().snapshot(), stock.group)] = stock.size();
    });
    {
      const auto latest = bulletin->lock();
      ++latest->number;
      latest->report = report.SerializeAsString();
    }
    co_await sleep_for(std::chrono::seconds(1));
  }
}

}  // namespace forkd::fleet
