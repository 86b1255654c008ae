#pragma once

#include <chrono>
#include <cstdint>
#include <optional>

// What a host can hold, as plain functions of its limits and of what was last measured.
namespace forkd::pool {

struct HostLimits {
  std::optional<uint64_t> memory_bytes;        // For all VMs and caches together.
  std::optional<uint64_t> host_reserve_bytes;  // Kept available. By default a twentieth, and 256 MiB at least.
  std::optional<uint64_t> disk_reserve_bytes;  // Likewise. By default a twentieth, and 1 GiB at most.
  double growth_reserve = 0.02;                // The share of each guest's size that is kept free for it.
  double memory_overcommit = 32;
  double vcpu_overcommit = 1024;
  double memory_pressure_percent = 25;
  uint32_t sandboxes = 100'000;
  uint32_t queue = 1024;
};

struct HostReading {
  uint32_t cpus = 1;
  uint64_t memory_bytes = 0;
  uint64_t available_memory_bytes = 0;
  uint64_t private_bytes = 0;  // Of all VMs.
  uint64_t cache_bytes = 0;
  uint64_t reclaimable_bytes = 0;  // The part of both that is in parked VMs, and in caches that no sandbox uses.
  uint64_t promised_bytes = 0;     // What caches that are being loaded have yet to take.
  uint64_t disk_bytes = 0;
  uint64_t available_disk_bytes = 0;  // Without the room that volumes have been promised.
  uint64_t stop_bytes = 0;            // The most disk that pausing all sandboxes could take.
  uint64_t stop_room_bytes = 0;       // How much of the disk a stop may use.
  bool lacks_descriptors = false;
  double memory_pressure_percent = 0;  // The share of time in which some task waited for memory.
};

// What the host must give up. Each step includes those before it.
enum class Shortage : uint8_t { none, drop_spares, pause_idle, pause_busy };

struct Capacity {
  uint64_t host_reserve_bytes() const;
  // With less than this available, growing guests stand still, and busy ones are paused.
  uint64_t memory_floor_bytes() const { return host_reserve_bytes() / 2; }
  uint64_t disk_reserve_bytes() const;
  // All that forkd could have on a host that ran nothing else.
  uint64_t usable_bytes() const;
  // What can still be taken before the host's reserve or the limit is reached. Negative beyond that.
  int64_t free_bytes() const;
  // These take the sum of the running guests' sizes. Spare memory may go to parked VMs and caches; headroom is what
  // there would be if those were dropped.
  int64_t spare_bytes(uint64_t guest_bytes) const;
  int64_t headroom_bytes(uint64_t guest_bytes) const;
  bool under_pressure() const { return reading.memory_pressure_percent > limits.memory_pressure_percent; }

  Shortage shortage(uint64_t guest_bytes) const;
  // Whether any tenant's disks may have to be held.
  bool disk_is_short() const { return reading.available_disk_bytes < 2 * disk_reserve_bytes(); }
  // Whether the disks of a tenant's guests may grow no further. It takes what they have written, and the mean of that
  // over all tenants that run any.
  bool holds_disks(uint64_t written_bytes, uint64_t mean_written_bytes) const;
  // Before guests that all write at full speed could use up what is free.
  std::chrono::milliseconds time_to_next_look() const;

  HostLimits limits;
  HostReading reading;
};

}  // namespace forkd::pool
