#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "base/mapping.h"
#include "base/units.h"

struct io_uring;

namespace forkd::snapshot {

// Buffers, each with a read under way: through io_uring, or else as a hint to the kernel and a later pread.
class ReadSlots {
 public:
  static constexpr size_t count = 48;
  static constexpr size_t slot_bytes = 256 * kib;

  explicit ReadSlots(bool use_io_uring);
  ReadSlots(const ReadSlots&) = delete;
  ReadSlots& operator=(const ReadSlots&) = delete;
  ~ReadSlots();

  // Empty if io_uring is in use.
  const std::string& io_uring_problem() const { return problem_; }
  // Readable when a read has ended. None if reads are always ready.
  std::optional<int> fd() const;

  // The slot is ready, and `file` stays open until it is ready again.
  void start(size_t slot, int file, uint64_t offset, size_t size);
  // Hands the kernel what was started, in one call, and notes what has ended. False if it must be called again soon.
  bool advance();
  bool ready(size_t slot) const { return !slots_[slot].in_ring; }
  // Part of what a ready slot was to read. Reads whatever of it is still missing, and throws if that fails.
  std::span<const std::byte> bytes(size_t slot, uint64_t offset, size_t size);
  // Gives the memory of all buffers back. No slot is in use.
  void shrink();

 private:
  struct Slot {
    int file = -1;
    uint64_t offset = 0;
    size_t done = 0;
    bool in_ring = false;
  };

  std::span<std::byte> buffer(size_t slot) const { return buffers_.bytes().subspan(slot * slot_bytes, slot_bytes); }

  Mapping buffers_;
  std::array<Slot, count> slots_;
  std::unique_ptr<io_uring> ring_;
  size_t in_kernel_ = 0;
  std::string problem_;
};

}  // namespace forkd::snapshot
