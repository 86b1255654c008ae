#include "bench/benchmarks.h"
#include "bench/own_daemon.h"
#include "bench/probe_client.h"
#include "tools/builder/builder.h"

namespace forkd::bench {
namespace {

constexpr uint64_t content_pages = gib / page_bytes;
constexpr uint64_t working_set_pages = 16 * mib / page_bytes;
// Spreads the working set over all of the content, and over each kind of page in it.
constexpr uint64_t working_set_stride = content_pages / working_set_pages - 1;
constexpr uint64_t chain_depth = 50;

std::vector<std::string> read_working_set() {
  return probe_command("checksum", 0, working_set_pages, working_set_stride);
}

// Returns the checksum of the working set.
std::string build_root(client::Client& client) {
  const std::string sandbox = builder::boot_probe(client, {.memory_bytes = gib + 8 * mib}).id();
  run_or_throw(client, sandbox, probe_command("fill", 0, content_pages, 1));
  proto::CommitRequest commit;
  commit.set_sandbox(sandbox);
  commit.set_name("root");
  commit.set_record_working_set(true);
  *commit.mutable_warm_up() = client::make_command(read_working_set());
  client.commit(commit);
  std::string checksum = run_or_throw(client, sandbox, read_working_set());
  client.remove(sandbox);
  return checksum;
}

// Each generation rewrites 1 MiB in one piece, and 16 scattered pages of the working set.
std::string build_chain(client::Client& client) {
  constexpr uint64_t piece_pages = mib / page_bytes, scattered_pages = 16;
  std::string checksum;
  for (uint64_t depth = 1; depth <= chain_depth; ++depth) {
    const std::string sandbox = client.create(depth == 1 ? "root" : "chain").id();
    run_or_throw(client, sandbox,
                 probe_command("write", depth * content_pages / (chain_depth + 1), piece_pages, depth));
    run_or_throw(client, sandbox,
                 probe_command("write", depth * working_set_stride, scattered_pages, depth,
                               working_set_stride * (working_set_pages / scattered_pages)));
    client.commit(sandbox, "chain");
    if (depth == chain_depth) checksum = run_or_throw(client, sandbox, read_working_set());
    client.remove(sandbox);
  }
  return checksum;
}

struct ColdStart {
  std::string name;
  std::string snapshot;
  std::string prefetch;
  std::string checksum;
  Samples samples;
};

void time_cold_start(OwnDaemon& daemon, ColdStart& start) {
  daemon.start({"--prefetch", start.prefetch});
  daemon.evict_files();
  client::Client client = daemon.connect();
  const Stopwatch watch;
  const std::string checksum = run_or_throw(client, client.create(start.snapshot).id(), read_working_set());
  start.samples.push_back(watch.microseconds());
  if (checksum != start.checksum) fail(ErrorCode::damaged, "a clone of ", start.snapshot, " read wrong pages");
}

}  // namespace

void measure_cold_starts(size_t runs, Report& report) {
  OwnDaemon daemon;
  daemon.start();
  client::Client client = daemon.connect();
  const std::string root_checksum = build_root(client);
  const std::string chain_checksum = build_chain(client);
  report.add("root_stored_bytes", static_cast<double>(client.inspect_snapshot("root").stored_bytes()));
  report.add("working_set_bytes", static_cast<double>(client.inspect_snapshot("root").working_set_bytes()));

  std::vector<ColdStart> starts{{"prefetched_us", "root", "working-set", root_checksum},
                                {"eager_us", "root", "eager", root_checksum},
                                {"on_demand_us", "root", "on-demand", root_checksum},
                                {"chain_50_us", "chain", "working-set", chain_checksum}};
  // In turns, so that a change in the machine's load falls on all alike.
  for (size_t run = 0; run < runs; ++run) {
    for (ColdStart& start : starts) time_cold_start(daemon, start);
  }
  for (const ColdStart& start : starts) report.add(start.name, start.samples);
}

}  // namespace forkd::bench
