#pragma once

#include "base/async/notifier.h"
#include "base/async/semaphore.h"
#include "base/disk_space.h"
#include "forkd/volumes/catalog.h"
#include "pool/capacity.h"

namespace forkd::daemon {

// Who a snapshot is written for. Only the daemon's own pauses may use the disk's reserve, and the room that
// volumes have been promised but do not hold.
enum class Spender : uint8_t { tenant, daemon };

// What is free on the state folder's disk, and who has been promised a part of it: volumes, and pauses under way.
class DiskLedger {
 public:
  // Holds a pause's room until it goes.
  class Reservation {
   public:
    Reservation(DiskLedger& ledger, uint64_t bytes, Semaphore::Permit permit);
    Reservation(const Reservation&) = delete;
    Reservation& operator=(const Reservation&) = delete;
    ~Reservation();

   private:
    DiskLedger& ledger_;
    uint64_t bytes_;
    Semaphore::Permit permit_;
  };

  // At most `writers` reservations are held at once.
  DiskLedger(std::string folder, volumes::Catalog& volumes, const pool::Capacity& capacity, size_t writers)
      : folder_(std::move(folder)), volumes_(volumes), capacity_(capacity), writers_(writers) {}

  // Measured now. What volumes have been promised is not available.
  DiskSpace space() const;
  // How much of the file system a writer has to leave free, apart from the reservations.
  uint64_t floor_bytes(Spender spender) const;
  // What is free above that floor, measured now.
  uint64_t room_bytes(Spender spender) const;

  // Serves requests in their order of arrival, but the daemon's ahead of tenants'. `bytes` is the most that the writer
  // can need, and compression often makes it less. So a request that does not fit is granted too, once there is no
  // other, and may then fail.
  Task<std::unique_ptr<Reservation>> reserve(uint64_t bytes, Spender spender);

 private:
  std::string folder_;
  volumes::Catalog& volumes_;
  const pool::Capacity& capacity_;
  Semaphore tenants_line_{1};
  Semaphore daemons_line_{1};
  bool daemon_waits_ = false;
  Semaphore writers_;
  uint64_t reserved_bytes_ = 0;
  Notifier changed_;
};

}  // namespace forkd::daemon
