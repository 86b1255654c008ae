#include "forkd/host/disk_ledger.h"

namespace forkd::daemon {
namespace {

// For the journal, the audit log, and the last pieces of a snapshot.
constexpr uint64_t daemons_floor_bytes = 2 * mib;

}  // namespace

DiskLedger::Reservation::Reservation(DiskLedger& ledger, uint64_t bytes, Semaphore::Permit permit)
    : ledger_(ledger), bytes_(bytes), permit_(std::move(permit)) {
  ledger_.reserved_bytes_ += bytes_;
}

DiskLedger::Reservation::~Reservation() {
  ledger_.reserved_bytes_ -= bytes_;
  ledger_.changed_.notify_all();
}

DiskSpace DiskLedger::space() const {
  DiskSpace space = disk_space(folder_);
  space.available_bytes = space.available_above(volumes_.unwritten_bytes());
  return space;
}

uint64_t DiskLedger::floor_bytes(Spender spender) const {
  const uint64_t reserve = capacity_.disk_reserve_bytes();
  return spender == Spender::tenant ? reserve + volumes_.unwritten_bytes() : std::min(reserve, daemons_floor_bytes);
}

uint64_t DiskLedger::room_bytes(Spender spender) const {
  return disk_space(folder_).available_above(floor_bytes(spender));
}

Task<std::unique_ptr<DiskLedger::Reservation>> DiskLedger::reserve(uint64_t bytes, Spender spender) {
  const bool for_daemon = spender == Spender::daemon;
  const auto first = co_await (for_daemon ? daemons_line_ : tenants_line_).acquire();
  if (for_daemon) daemon_waits_ = true;
  const OnExit served([&] {
    if (for_daemon) daemon_waits_ = false;
    changed_.notify_all();
  });
  auto permit = co_await writers_.acquire();
  while ((daemon_waits_ && !for_daemon) || (reserved_bytes_ > 0 && reserved_bytes_ + bytes > room_bytes(spender))) {
    co_await changed_.wait();
  }
  co_return std::make_unique<Reservation>(*this, bytes, std::move(permit));
}

}  // namespace forkd::daemon
