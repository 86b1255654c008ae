#pragma once

#include <list>
#include <memory>
#include <string>

#include "base/async/notifier.h"
#include "base/fd.h"
#include "proto/volume.pb.h"

namespace forkd::daemon {
class Call;
}  // namespace forkd::daemon

namespace forkd::volumes {

enum class Access : uint8_t { read, write };

struct Claim {
  Access access = Access::read;
  std::string holder;  // As in "sandbox ID".
  bool granted = false;
  bool leaving = false;  // It is about to end, so it is worth waiting for.
};

struct Volume {
  // A branch's copy has a name that starts with a dot, which no client can use.
  bool is_copy() const { return name.starts_with('.'); }

  std::string tenant;
  std::string name;
  std::string path;
  proto::VolumeHeader header;
  std::string problem;
  // Otherwise it is being made or removed: no client can find it, and it goes with its last lease.
  bool lasting = false;
  uint64_t unallocated_bytes = 0;  // As the catalog last saw it.
  std::list<Claim> claims;         // In the order of their turns.
  Notifier changed;
};

using VolumePtr = std::shared_ptr<Volume>;

// A place in a volume's line, and then the right to use it. A writer is alone, and readers share. Nobody overtakes, so
// readers cannot keep a writer out for ever.
class Lease {
 public:
  // At the end of the line, or at its head if the claim is granted already. `on_last` runs if the volume is not lasting
  // when its last lease ends.
  Lease(VolumePtr volume, Claim claim, std::function<void(const Volume&)> on_last);
  Lease(Lease&&) noexcept = default;
  Lease& operator=(Lease&&) = delete;
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;
  ~Lease();

  Volume& volume() const { return *volume_; }
  const VolumePtr& shared_volume() const { return volume_; }
  Claim& claim() const { return *claim_; }

  // Past the deadline, throws who is in the way.
  Task<> await_turn(daemon::Call& call, Clock::time_point deadline) const;

  // The file, with a lock that lasts as long as any copy of the descriptor. A lease ends when its VM is killed, but
  // that process can write for a moment longer, so this waits for the lock.
  Task<Fd> open() const;
  // For a VMM that may hold the lock already.
  Fd open_without_waiting() const;

 private:
  const Claim* obstacle() const;

  VolumePtr volume_;
  std::list<Claim>::iterator claim_;
  std::function<void(const Volume&)> on_last_;
};

// What a volume's file takes of the host's disk. For a copy, that is what it stores.
uint64_t allocated_bytes(const std::string& path);

[[noreturn]] void fail_no_such_volume(std::string_view name);

}  // namespace forkd::volumes
