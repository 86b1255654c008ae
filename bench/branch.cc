#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>

#include "base/mapping.h"
#include "bench/benchmarks.h"
#include "bench/own_daemon.h"
#include "bench/probe_client.h"
#include "tools/builder/builder.h"

namespace forkd::bench {
namespace {

constexpr uint64_t dirty_bytes = 128 * mib;

// Until fork(2) returns in the parent.
Samples time_bare_forks(size_t runs) {
  const Mapping memory(dirty_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS);
  check(::madvise(memory.bytes().data(), dirty_bytes, MADV_NOHUGEPAGE), "turn off huge pages");
  Samples samples;
  for (size_t run = 0; run < runs; ++run) {
    std::ranges::fill(memory.bytes(), static_cast<std::byte>(run + 1));
    const Stopwatch watch;
    const pid_t child = check(::fork(), "fork");
    if (child == 0) ::_exit(0);
    samples.push_back(watch.microseconds());
    check(::waitpid(child, nullptr, 0), "wait for a child");
  }
  return samples;
}

void time_branches(client::Client& client, uint64_t memory_bytes, const std::string& name, size_t runs,
                   Report& report) {
  builder::build_probe(client, name, {.memory_bytes = memory_bytes});
  Samples pauses, answers;
  for (size_t run = 0; run < runs; ++run) {
    const std::string parent = client.create(name).id();
    run_or_throw(client, parent, probe_command("write", 0, dirty_bytes / page_bytes, run + 1));
    const Stopwatch watch;
    const std::string child = client.branch(parent).front().id();
    answers.push_back(watch.microseconds());
    pauses.push_back(static_cast<double>(client.inspect(parent).last_stall_us()));
    client.remove(child);
    client.remove(parent);
  }
  report.add(cat("pause_", name, "_us"), pauses);
  report.add(cat("child_answer_", name, "_us"), answers);
}

}  // namespace

void measure_branch(size_t runs, Report& report) {
  report.add("dirty_bytes", static_cast<double>(dirty_bytes));
  report.add("bare_fork_us", time_bare_forks(runs));
  OwnDaemon daemon;
  daemon.start();
  client::Client client = daemon.connect();
  time_branches(client, 512 * mib, "512m", runs, report);
  time_branches(client, 4 * gib, "4g", runs, report);
}

}  // namespace forkd::bench
