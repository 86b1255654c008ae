#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>

#include "base/mapping.h"
#include "bench/benchmarks.h"
#include "bench/probe_client.h"
#include "bench/rig.h"

namespace forkd::bench {
namespace {

// Until fork(2) returns in the parent.
Samples time_bare_forks(uint64_t dirty_bytes, size_t runs) {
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

Argv dirtying_command(const GuestFiles& guest, uint64_t bytes, size_t seed) {
  if (!guest.is_linux()) return probe_command("write", 0, bytes / page_bytes, seed);
  return {"sh", "-c", cat("head -c ", bytes, " /dev/urandom >/dev/shm/dirty")};
}

void time_branches(const GuestFiles& guest, uint64_t dirty_bytes, const std::string& name, size_t runs,
                   Report& report) {
  Rig rig(guest);
  rig.serve_from(proto::Sandbox::FORK);
  client::Client& client = rig.tenant();
  Samples pauses, answers, commands;
  for (size_t run = 0; run < runs; ++run) {
    const std::string parent = rig.run_job(dirtying_command(guest, dirty_bytes, run + 1)).id();
    const Stopwatch watch;
    const std::string child = client.branch(parent).front().id();
    answers.push_back(watch.microseconds());
    run_or_throw(client, child, guest.empty_command());
    commands.push_back(watch.microseconds());
    pauses.push_back(static_cast<double>(client.inspect(parent).last_stall_us()));
    client.remove(child);
    client.remove(parent);
  }
  report.add_cost(cat("pause_", name), pauses);
  report.add_cost(cat("child_answer_", name), answers);
  report.add_cost(cat("child_command_", name), commands);
}

}  // namespace

void measure_branch(const GuestFiles& guest, size_t runs, Report& report) {
  const uint64_t dirty_bytes = guest.is_linux() ? 32 * mib : 128 * mib;
  report.add("dirty_bytes", static_cast<double>(dirty_bytes));
  report.add_cost("bare_fork", time_bare_forks(dirty_bytes, runs));
  GuestFiles sized = guest;
  sized.memory_bytes = 512 * mib;
  time_branches(sized, dirty_bytes, "512m", runs, report);
  if (guest.is_linux()) return;
  sized.memory_bytes = 4 * gib;
  time_branches(sized, dirty_bytes, "4g", runs, report);
}

}  // namespace forkd::bench
