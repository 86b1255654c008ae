#include "forkd/monitor.h"

#include <malloc.h>
#include <poll.h>
#include <sched.h>
#include <spdlog/spdlog.h>
#include <sys/resource.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <csignal>
#include <set>
#include <thread>

#include "base/child.h"
#include "base/file.h"
#include "base/proc_fields.h"
#include "forkd/disk_quota.h"
#include "pool/host_memory.h"
#include "snapshot/store/cache.h"

namespace forkd::daemon {
namespace {

using namespace std::chrono_literals;

// Keeps the measuring of many sandboxes to a few hundredths of a CPU.
constexpr auto measuring_pause_per_sandbox = 1ms;
// A guest that takes less of a CPU than one part in this many does nothing but keep time.
constexpr int idle_cpu_divisor = 20;
constexpr auto idle_cpu_slack = 50ms;

// Without cgroups, each busy vCPU gets as much time as the thread that has to stop them from filling the host.
// Only root, or a user with RLIMIT_NICE to spare, can have this.
void raise_thread_priority() {
  constexpr int steps = 10;
  const sched_param none{};
  // A zygote that this thread starts is not to inherit it.
  if (::sched_getscheduler(0) != SCHED_OTHER || ::sched_setscheduler(0, SCHED_OTHER | SCHED_RESET_ON_FORK, &none) != 0)
    return;
  ::setpriority(PRIO_PROCESS, ::gettid(), ::getpriority(PRIO_PROCESS, ::gettid()) - steps);
}

uint64_t memory_held(const SandboxPtr& sandbox) {
  return sandbox->description.private_memory_bytes();
}

// What ending it would free.
uint64_t disk_held(const SandboxPtr& sandbox) {
  return sandbox->description.written_disk_bytes() + sandbox->volumes.copied_bytes();
}

SandboxPtr largest(const std::vector<SandboxPtr>& sandboxes, uint64_t (*size)(const SandboxPtr&)) {
  const auto found = std::ranges::max_element(sandboxes, {}, size);
  return found == sandboxes.end() ? nullptr : *found;
}

// Of the caches that only parked VMs map, and which would so be unused without them.
uint64_t parked_cache_bytes(const pool::WarmPools& pools, const SandboxTable& table) {
  std::set<std::shared_ptr<snapshot::Cache>> caches;
  pools.for_each_stock([&](const pool::WarmPool&, const pool::ParkedStock& stock) {
    if (const auto* image = stock.image()) caches.insert(image->caches().begin(), image->caches().end());
  });
  for (const auto& [id, sandbox] : table.living()) {
    if (caches.empty()) break;
    if (!sandbox->vm || sandbox->vm->image() == nullptr) continue;
    for (const auto& cache : sandbox->vm->image()->caches()) caches.erase(cache);
  }
  uint64_t bytes = 0;
  for (const auto& cache : caches) bytes += cache->bytes();
  return bytes;
}

// The allocator keeps what a busy spell took. Little growth is left alone, since the next fork would fault it back in.
// What is freed after a trim shows as no growth, so there is another now and then.
void trim_heap(uint64_t& bytes_after_last_trim, uint64_t idle_seconds) {
  constexpr uint64_t period_seconds = 30;
  const auto heap_bytes = [] { return proc_field(read_file("/proc/self/status"), "RssAnon") * kib; };
  if (heap_bytes() < bytes_after_last_trim + 2 * mib && idle_seconds % period_seconds != 0) return;
  ::malloc_trim(0);
  bytes_after_last_trim = heap_bytes();
}

}  // namespace

Monitor::Monitor(Host& host, SandboxTable& table, Lifecycle& lifecycle)
    : host_(host), table_(table), lifecycle_(lifecycle) {
  read_host();
  spawn(host.executor, watch_host());
  spawn(host.executor, tidy_up());
}

void Monitor::read_host() {
  const pool::HostMemory memory = pool::read_host_memory(host_.cgroups);
  struct statvfs disk{};
  check(::statvfs(host_.settings.state_dir.c_str(), &disk), "examine ", host_.settings.state_dir);
  const snapshot::PageServerStatistics pages = host_.pages.statistics();
  const uint64_t parked_bytes = host_.pools.totals().private_bytes;
  const uint64_t spare_cache_bytes = pages.unused_cache_bytes + parked_cache_bytes(host_.pools, table_);
  const bool loads_whole_caches = host_.pages.options().prefetch != snapshot::Prefetch::on_demand;
  uint64_t private_bytes = parked_bytes;
  for (const auto& [id, sandbox] : table_.living()) private_bytes += sandbox->description.private_memory_bytes();
  host_.gate.observe({.cpus = std::max(std::thread::hardware_concurrency(), 1U),
                      .memory_bytes = memory.total_bytes,
                      .available_memory_bytes = memory.available_bytes,
                      .private_bytes = private_bytes,
                      .cache_bytes = pages.cache_bytes,
                      .reclaimable_bytes = parked_bytes + spare_cache_bytes,
                      .promised_bytes = loads_whole_caches ? pages.unfilled_cache_bytes : 0,
                      .disk_bytes = disk.f_blocks * disk.f_frsize,
                      .available_disk_bytes = disk.f_bavail * disk.f_frsize,
                      .memory_pressure_percent = memory.pressure_percent});
}

Task<> Monitor::measure_sandboxes() {
  struct Subject {
    SandboxPtr sandbox;
    pid_t pid;
    std::shared_ptr<const Fd> disk_writes;
    pool::Usage usage;
  };
  std::vector<Subject> subjects;
  for (const auto& [id, sandbox] : table_.living()) {
    if (sandbox->vm && !sandbox->vm->stop_reason())
      subjects.push_back({sandbox, sandbox->vm->pid(), sandbox->vm->disk_writes()});
  }
  if (subjects.empty()) co_return;
  co_await own_worker_.run([&] {
    for (Subject& each : subjects)
      each.usage = pool::measure_usage(each.pid, std::exchange(each.disk_writes, nullptr)->get());
  });
  const auto now = Clock::now();
  for (const Subject& each : subjects) {
    Sandbox& sandbox = *each.sandbox;
    if (!sandbox.vm || sandbox.vm->pid() != each.pid) continue;
    // A leaky bucket, since CPU time comes in ticks that are too coarse to judge one short interval by.
    const auto allowance = std::chrono::ceil<std::chrono::milliseconds>(now - last_measured_) / idle_cpu_divisor;
    sandbox.cpu_accounted = std::min(each.usage.cpu, sandbox.cpu_accounted + allowance);
    if (each.usage.cpu - sandbox.cpu_accounted > idle_cpu_slack || sandbox.vm->agent().has_open_streams()) {
      sandbox.last_active = now;
      sandbox.cpu_accounted = each.usage.cpu;
    }
    sandbox.note_usage(each.usage);
  }
  last_measured_ = now;
}

pool::Shortage Monitor::shortage() const {
  const pool::Admission& admission = host_.gate.admission();
  return admission.capacity().shortage(admission.held().memory_bytes);
}

Task<> Monitor::watch_host() {
  const pool::Admission& admission = host_.gate.admission();
  raise_thread_priority();
  co_await own_worker_.run(raise_thread_priority);
  for (;;) {
    co_await sleep_for(admission.capacity().time_to_next_look());
    try {
      read_host();
      if (shortage() >= pool::Shortage::pause_idle || admission.capacity().disk_is_critical() ||
          Clock::now() - last_measured_ > admission.held().running * measuring_pause_per_sandbox) {
        co_await measure_sandboxes();
        read_host();
      }
      // If automatic pools have given way, the next look shows whether that was enough.
      const bool can_wait = host_.pools.fit_to_host() && shortage() != pool::Shortage::kill;
      if (shortage() != pool::Shortage::none && !can_wait) co_await relieve_memory();
      if (!admission.capacity().disk_is_critical()) continue;
      // Ending a sandbox that has written little would not help, and the disk may be full of something else.
      const SandboxPtr writer = largest(table_.running(), disk_held);
      if (writer && disk_held(writer) > admission.capacity().disk_reserve_bytes() / 2) {
        co_await kill(writer, proto::Sandbox::DISK, "the host ran out of disk, and this sandbox had written the most");
      }
    } catch (const std::exception& error) {
      spdlog::warn("cannot watch over the host: {}", error.what());
    }
  }
}

Task<> Monitor::relieve_memory() {
  const pool::Capacity& capacity = host_.gate.admission().capacity();
  if (capacity.reading.reclaimable_bytes > 0) {
    co_await drop_spares();
    // Parked VMs take a moment to go, so what else is needed shows at the next look.
    if (capacity.reading.reclaimable_bytes > 0 || shortage() != pool::Shortage::kill) co_return;
  }
  if (shortage() >= pool::Shortage::pause_idle && !pausing_) {
    std::vector<SandboxPtr> idle = table_.running();
    std::erase_if(idle,
                  [&](const SandboxPtr& each) { return Clock::now() - each->last_active < host_.settings.idle_after; });
    if (const SandboxPtr sleeper = largest(idle, memory_held)) {
      pausing_ = true;
      spawn(host_.executor, pause_idle(sleeper));
    }
  }
  while (shortage() == pool::Shortage::kill) {
    const SandboxPtr hog = largest(table_.running(), memory_held);
    if (!hog) break;
    co_await kill(hog, proto::Sandbox::MEMORY, "the host ran out of memory, and this sandbox held the most");
    // Its cache may be unused now, and goes before another sandbox does.
    if (capacity.reading.reclaimable_bytes > 0) break;
  }
}

Task<> Monitor::drop_spares() {
  const pool::Admission& admission = host_.gate.admission();
  if (host_.pages.statistics().unused_cache_bytes > 0) {
    co_await own_worker_.run([&] { host_.pages.drop_unused(); });
    read_host();
  }
  const int64_t spare = admission.capacity().spare_bytes(admission.held().memory_bytes);
  const uint64_t wanted = admission.capacity().under_pressure() ? UINT64_MAX : std::max<int64_t>(-spare, 0);
  if (const uint64_t freed = host_.pools.shed(wanted); freed > 0) {
    spdlog::warn("memory is short: dropped {} of parked VMs", format_size(freed));
  }
}

Task<> Monitor::pause_idle(SandboxPtr sandbox) {
  try {
    co_await lifecycle_.pause(sandbox, proto::Sandbox::MEMORY);
    spdlog::warn("memory is short: paused the idle sandbox {}", sandbox->id());
  } catch (const std::exception& error) {
    spdlog::warn("memory is short, and sandbox {} cannot be paused: {}", sandbox->id(), error.what());
    // Another gets the next try.
    sandbox->last_active = Clock::now();
  }
  pausing_ = false;
}

// Returns once what the sandbox held is free, so that one shortage does not cost two sandboxes.
Task<> Monitor::kill(SandboxPtr sandbox, proto::Sandbox::Cause cause, std::string reason) {
  constexpr int patience_ms = 2000;
  const Fd pidfd = duplicate(sandbox->vm->pidfd());
  std::shared_ptr<const Fd> disk_writes = sandbox->vm->disk_writes();
  // Not awaited, since a sandbox that is pausing has to wait for its worker.
  spawn(host_.executor, lifecycle_.remove(sandbox, cause, std::move(reason)));
  co_await own_worker_.run([&] {
    // Left to itself, the VM would free its memory only as fast as its CPU cap and the other guests let it.
    signal_process(pidfd.get(), SIGKILL);
    ::syscall(SYS_process_mrelease, pidfd.get(), 0);
    pollfd ended{.fd = pidfd.get(), .events = POLLIN};
    ::poll(&ended, 1, patience_ms);
    disk_writes.reset();
  });
  read_host();
}

Task<> Monitor::tidy_up() {
  uint64_t trimmed_heap_bytes = 0, idle_seconds = 0;
  for (;;) {
    co_await sleep_for(1s);
    try {
      host_.pools.drop_idle();
      host_.launcher.forget_closed_snapshots();
      if (host_.cgroups.problem().empty()) co_await host_.workers.run([&] { host_.cgroups.sweep(); });
      for (const Tenant* tenant : host_.tenants.with_disk_quota()) co_await measure_disk_use(host_, table_, *tenant);
      idle_seconds = table_.living().empty() ? idle_seconds + 1 : 0;
      if (idle_seconds > 0) co_await host_.workers.run([&] { trim_heap(trimmed_heap_bytes, idle_seconds); });
    } catch (const std::exception& error) {
      spdlog::warn("cannot sweep cgroups or measure disk quotas: {}", error.what());
    }
  }
}

}  // namespace forkd::daemon
