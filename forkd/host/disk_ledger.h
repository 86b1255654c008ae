#pragma once

#include "base/async/notifier.h"
#include "base/async/semaphore.h"
#include "base/disk_space.h"
#include "forkd/host/gate.h"

namespace forkd::daemon {

// Who a snapshot is written for. Only the daemon's own pauses may use the disk's reserve, and the room that
// volumes have been promised but do not hold.
enum class Spender : uint8_t { tenant, daemon };

// What is free on the state folder's disk, and who has been promised a part of it: volumes, and pauses under way. Any
// thread may use it.
class DiskLedger {
 public:
  // Holds a pause's room until it goes.
  using Hold = std::shared_ptr<void>;

  // At most `writers` holds exist at once. `promised_bytes` gives what volumes have been promised but do not hold.
  DiskLedger(Executor home, std::string folder, const Gate& gate, std::function<uint64_t()> promised_bytes,
             size_t writers)
      : home_(std::move(home)),
        folder_(std::move(folder)),
        gate_(gate),
        promised_bytes_(std::move(promised_bytes)),
        writers_(writers) {}

  // How much of the file system a writer has to leave free, apart from the holds.
  uint64_t floor_bytes(Spender spender) const;
  // These two ask the file system. The first leaves out what volumes have been promised, and the second the floor.
  DiskSpace space() const;
  uint64_t room_bytes(Spender spender) const;

  // Serves requests in their order of arrival, but the daemon's ahead of tenants'. `bytes` is the most that the writer
  // can need, and compression often makes it less. So a request that does not fit is granted too, once there is no
  // other, and may then fail.
  Task<Hold> reserve(uint64_t bytes, Spender spender) { return run_on(home_, wait_in_line(bytes, spender)); }

 private:
  Task<Hold> wait_in_line(uint64_t bytes, Spender spender);
  Task<bool> fits(uint64_t bytes, Spender spender) const;

  const Executor home_;
  const std::string folder_;
  const Gate& gate_;
  const std::function<uint64_t()> promised_bytes_;
  // The rest belongs to the home loop.
  Semaphore tenants_line_{1};
  Semaphore daemons_line_{1};
  bool daemon_waits_ = false;
  Semaphore writers_;
  uint64_t reserved_bytes_ = 0;
  uint64_t releases_ = 0;
  Notifier changed_;
};

}  // namespace forkd::daemon
