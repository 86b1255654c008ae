#include "forkd/sandbox/memory_relief.h"

#include <poll.h>
#include <spdlog/spdlog.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "pool/victims.h"
#include "snapshot/store/cache.h"

namespace forkd::daemon {
namespace {

// What each holds of its own, and an equal share of each cache that it maps: a resumed sandbox has nearly all there.
std::vector<pool::Resident> as_residents(const std::vector<SandboxPtr>& sandboxes) {
  using Caches = std::vector<std::shared_ptr<snapshot::Cache>>;
  const auto caches_of = [](const SandboxPtr& each) {
    return each->vm->image() != nullptr ? each->vm->image()->caches() : Caches();
  };
  std::map<std::shared_ptr<snapshot::Cache>, uint64_t> users;
  for (const SandboxPtr& each : sandboxes) {
    for (const auto& cache : caches_of(each)) ++users[cache];
  }
  std::vector<pool::Resident> residents;
  for (const SandboxPtr& each : sandboxes) {
    residents.push_back({each->tenant.name, each->description.private_memory_bytes()});
    for (const auto& cache : caches_of(each)) residents.back().bytes += cache->bytes() / users.at(cache);
  }
  return residents;
}

}  // namespace

Task<> MemoryRelief::act() {
  const pool::Shortage shortage = host_.gate.admission().shortage();
  if (shortage != pool::Shortage::pause_busy) unpausable_.clear();
  // After each step, the next reading shows whether that was enough.
  if (host_.pools.fit_to_host() || shortage == pool::Shortage::none) co_return;
  if (host_.pages.statistics().unused_cache_bytes > 0) co_return co_await drop_caches();
  if (host_.gate.admission().capacity().reading.reclaimable_bytes > 0) co_return drop_parked_vms();
  if (shortage >= pool::Shortage::pause_idle && !pausing_idle_ && leaving_.empty()) pause_largest_idle();
  if (shortage == pool::Shortage::pause_busy) evict_next();
}

Task<> MemoryRelief::drop_caches() {
  co_await worker_.run([&] { host_.pages.drop_unused(); });
}

void MemoryRelief::drop_parked_vms() {
  const pool::Admission& admission = host_.gate.admission();
  const int64_t spare = admission.capacity().spare_bytes(admission.held().memory_bytes);
  const uint64_t wanted = admission.capacity().under_pressure() ? UINT64_MAX : std::max<int64_t>(-spare, 0);
  if (const uint64_t freed = host_.pools.shed(wanted); freed > 0) {
    spdlog::warn("memory is short: dropped {} of parked VMs", format_size(freed));
  }
}

void MemoryRelief::pause_largest_idle() {
  std::vector<SandboxPtr> idle = table_.running();
  std::erase_if(idle,
                [&](const SandboxPtr& each) { return Clock::now() - each->last_active < host_.settings.idle_after; });
  if (idle.empty()) return;
  pausing_idle_ = true;
  const std::vector<pool::Resident> residents = as_residents(idle);
  const auto largest = std::ranges::max_element(residents, {}, &pool::Resident::bytes);
  spawn(host_.executor, pause_idle(idle[largest - residents.begin()]));
}

Task<> MemoryRelief::pause_idle(SandboxPtr sandbox) {
  try {
    co_await lifecycle_.pause(sandbox, proto::Sandbox::MEMORY);
    spdlog::warn("memory is short: paused the idle sandbox {}", sandbox->id());
  } catch (const std::exception& error) {
    spdlog::warn("memory is short, and sandbox {} cannot be paused: {}", sandbox->id(), error.what());
    // Another gets the next try.
    sandbox->last_active = Clock::now();
  }
  pausing_idle_ = false;
}

void MemoryRelief::evict_next() {
  // One at a time, since its cache may go with it. More leave at once only if the others grow by more than that frees.
  const int64_t free = host_.gate.admission().capacity().free_bytes();
  if (leaving_.empty()) free_before_evictions_ = free;
  int64_t coming_free = 0;
  for (const auto& [sandbox, bytes] : leaving_) coming_free += static_cast<int64_t>(bytes);
  if (free + coming_free > free_before_evictions_) return;

  std::vector<SandboxPtr> running = table_.running();
  std::erase_if(running, [&](const SandboxPtr& each) { return leaving_.contains(each); });
  std::vector<pool::Resident> residents = as_residents(running);
  for (size_t index = 0; index < running.size(); ++index) {
    residents[index].can_be_paused = !unpausable_.contains(running[index]->id());
  }
  const std::optional<size_t> chosen = pool::choose_victim(residents);
  if (!chosen) return;
  const SandboxPtr& victim = running[*chosen];
  // Those that are on their way out may yet be enough.
  if (unpausable_.contains(victim->id()) && !leaving_.empty()) return;
  leaving_[victim] = std::max(residents[*chosen].bytes, page_bytes);
  spawn(host_.executor, evict(victim));
}

Task<> MemoryRelief::evict(SandboxPtr sandbox) {
  const OnExit left([this, &sandbox] { leaving_.erase(sandbox); });
  if (!sandbox->vm) co_return;
  // A stopped VM holds little else, and its pidfd outlasts the sandbox's hold on it.
  const std::shared_ptr<pool::Vm> vm = sandbox->vm;
  try {
    if (unpausable_.contains(sandbox->id())) {
      const std::string reason = "the host ran out of memory, its tenant held the most, and it could not be paused";
      co_await lifecycle_.remove(sandbox, proto::Sandbox::MEMORY, reason);
      // That frees some disk too.
      unpausable_.clear();
    } else {
      co_await lifecycle_.pause(sandbox, proto::Sandbox::MEMORY, true);
      spdlog::warn("memory has run out: paused sandbox {}, whose tenant held the most", sandbox->id());
    }
  } catch (const std::exception& error) {
    spdlog::warn("memory has run out, and sandbox {} cannot be paused: {}", sandbox->id(), error.what());
    unpausable_.insert(sandbox->id());
    co_return;
  }
  co_await until_freed(vm->pidfd());
}

// Of a VM that is being ended. Without this wait, one shortage would cost two sandboxes.
Task<> MemoryRelief::until_freed(int pidfd) {
  constexpr int patience_ms = 2000;
  co_await worker_.run([&] {
    // Left to itself, the VM would free its memory only as fast as its CPU cap and the other guests let it.
    ::syscall(SYS_process_mrelease, pidfd, 0);
    pollfd ended{.fd = pidfd, .events = POLLIN};
    ::poll(&ended, 1, patience_ms);
  });
}

}  // namespace forkd::daemon
