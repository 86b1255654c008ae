#include "forkd/host/disk_ledger.h"

namespace forkd::daemon {
namespace {

// For the journal, the audit log, and the last pieces of a snapshot.
constexpr uint64_t daemons_floor_bytes = 2 * mib;

}  // namespace

DiskSpace DiskLedger::space() const {
  DiskSpace space = disk_space(folder_);
  space.available_bytes = space.available_above(promised_bytes_());
  return space;
}

uint64_t DiskLedger::floor_bytes(Spender spender) const {
  const uint64_t reserve = gate_.capacity().disk_reserve_bytes();
  return spender == Spender::tenant ? reserve + promised_bytes_() : std::min(reserve, daemons_floor_bytes);
}

uint64_t DiskLedger::room_bytes(Spender spender) const {
  return disk_space(folder_).available_above(floor_bytes(spender));
}

Task<bool> DiskLedger::fits(uint64_t bytes, Spender spender) const {
  uint64_t room = 0;
  if (reserved_bytes_ == 0) co_return true;
  co_await run_blocking([&] { room = room_bytes(spender); });
  co_return reserved_bytes_ + bytes <= room;
}

Task<DiskLedger::Hold> DiskLedger::wait_in_line(uint64_t bytes, Spender spender) {
  const bool for_daemon = spender == Spender::daemon;
  const auto first = co_await (for_daemon ? daemons_line_ : tenants_line_).acquire();
  if (for_daemon) daemon_waits_ = true;
  const OnExit served([&] {
    if (for_daemon) daemon_waits_ = false;
    changed_.notify_all();
  });
  auto permit = co_await writers_.acquire();
  for (;;) {
    const uint64_t releases_before = releases_;
    const bool has_room = co_await fits(bytes, spender);
    if (has_room && (for_daemon || !daemon_waits_)) break;
    if (releases_ == releases_before) co_await changed_.wait();
  }
  reserved_bytes_ += bytes;
  co_return Hold(this, [this, bytes, permit = std::move(permit)](void*) mutable {
    dispatch_to(home_, [this, bytes, held = std::move(permit)] {
      reserved_bytes_ -= bytes;
      ++releases_;
      changed_.notify_all();
    });
  });
}

}  // namespace forkd::daemon
