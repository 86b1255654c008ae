#include "forkd/sandbox/monitor.h"

#include <malloc.h>
#include <spdlog/spdlog.h>

#include <filesystem>
#include <set>
#include <thread>

#include "base/descriptor_limit.h"
#include "base/file.h"
#include "base/proc_fields.h"
#include "forkd/host/disk_quota.h"
#include "forkd/sandbox/disk_pressure.h"
#include "forkd/sandbox/shutdown.h"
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

// Whether more than fifteen sixteenths of the daemon's limit are in use. The rest is for clients, pauses and commits.
bool is_near_descriptor_limit() {
  const rlim_t most = descriptor_limit().rlim_cur / 16 * 15;
  // Counting them takes long, and the size of their table bounds their number.
  if (proc_field(read_file("/proc/self/status"), "FDSize") <= most) return false;
  return std::cmp_greater(std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {}), most);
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
    : host_(host), table_(table), memory_relief_(host, table, lifecycle, own_worker_) {
  read_host();
  host.shells.set_memory_floor(host.gate.admission().capacity().memory_floor_bytes());
  spawn(host.executor, watch_host());
  spawn(host.executor, tidy_up());
}

void Monitor::read_host() {
  const pool::HostMemory memory = pool::read_host_memory(host_.cgroups);
  const DiskSpace disk = host_.disk.space();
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
                      .disk_bytes = disk.total_bytes,
                      .available_disk_bytes = disk.available_bytes,
                      .stop_bytes = bytes_to_pause_all(table_),
                      .lacks_descriptors = lacks_descriptors_,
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
  disk_free_when_measured_ = host_.gate.admission().capacity().reading.available_disk_bytes;
  bool lacks_descriptors = false;
  co_await own_worker_.run([&] {
    lacks_descriptors = is_near_descriptor_limit();
    for (Subject& each : subjects)
      each.usage = pool::measure_usage(each.pid, std::exchange(each.disk_writes, nullptr)->get());
  });
  lacks_descriptors_ = lacks_descriptors;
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

bool Monitor::measuring_is_due() const {
  const pool::Admission& admission = host_.gate.admission();
  const pool::Capacity& capacity = admission.capacity();
  const bool disk_runs_out =
      capacity.disk_is_short() && capacity.reading.available_disk_bytes + mib < disk_free_when_measured_;
  return admission.shortage() >= pool::Shortage::pause_idle || disk_runs_out ||
         Clock::now() - last_measured_ > admission.held().running * measuring_pause_per_sandbox;
}

Task<> Monitor::watch_host() {
  const pool::Capacity& capacity = host_.gate.admission().capacity();
  for (;;) {
    co_await sleep_for(capacity.time_to_next_look());
    try {
      if (lacks_descriptors_) {
        host_.launcher.forget_all_snapshots();
        co_await memory_relief_.drop_caches();
      }
      read_host();
      if (measuring_is_due()) {
        co_await measure_sandboxes();
        read_host();
      }
      press_on_writers(host_.executor, table_, capacity);
      co_await memory_relief_.act();
    } catch (const std::exception& error) {
      spdlog::warn("cannot watch over the host: {}", error.what());
    }
  }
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
