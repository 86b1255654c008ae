#include "snapshot/store/read_slots.h"

#include <fcntl.h>
#include <liburing.h>
#include <sys/mman.h>

#include <algorithm>
#include <system_error>

#include "base/error.h"
#include "base/fd.h"

namespace forkd::snapshot {

ReadSlots::ReadSlots(bool use_io_uring)
    : buffers_(count * slot_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS) {
  if (!use_io_uring) {
    problem_ = "it is switched off";
    return;
  }
  auto ring = std::make_unique<io_uring>();
  if (const int result = io_uring_queue_init(count, ring.get(), 0); result < 0) {
    problem_ = cat("the kernel refuses it: ", std::generic_category().message(-result));
    return;
  }
  ring_ = std::move(ring);
}

ReadSlots::~ReadSlots() {
  if (!ring_) return;
  // The kernel may still be writing to the buffers.
  while (in_kernel_ != 0) {
    io_uring_cqe* completion = nullptr;
    const int result = io_uring_wait_cqe(ring_.get(), &completion);
    if (result == -EINTR) continue;
    if (result < 0) break;
    io_uring_cqe_seen(ring_.get(), completion);
    --in_kernel_;
  }
  io_uring_queue_exit(ring_.get());
}

std::optional<int> ReadSlots::fd() const {
  return ring_ ? std::optional(ring_->ring_fd) : std::nullopt;
}

void ReadSlots::start(size_t slot, int file, uint64_t offset, size_t size) {
  io_uring_sqe* request = ring_ ? io_uring_get_sqe(ring_.get()) : nullptr;
  slots_[slot] = {.file = file, .offset = offset, .in_ring = request != nullptr};
  if (request == nullptr) {
    ::posix_fadvise(file, static_cast<off_t>(offset), static_cast<off_t>(size), POSIX_FADV_WILLNEED);
    return;
  }
  io_uring_prep_read(request, file, buffer(slot).first(size).data(), size, offset);
  io_uring_sqe_set_data64(request, slot);
}

bool ReadSlots::advance() {
  if (!ring_) return true;
  // What the kernel has no room for stays in the ring.
  if (io_uring_sq_ready(ring_.get()) != 0) in_kernel_ += std::max(io_uring_submit(ring_.get()), 0);
  io_uring_cqe* completion = nullptr;
  while (io_uring_peek_cqe(ring_.get(), &completion) == 0) {
    Slot& slot = slots_[io_uring_cqe_get_data64(completion)];
    // After a failed or short read, bytes() reads chunk by chunk, and so finds out which of them are affected.
    slot.done = std::max(completion->res, 0);
    slot.in_ring = false;
    io_uring_cqe_seen(ring_.get(), completion);
    --in_kernel_;
  }
  return io_uring_sq_ready(ring_.get()) == 0;
}

std::span<const std::byte> ReadSlots::bytes(size_t slot, uint64_t offset, size_t size) {
  const Slot& state = slots_[slot];
  const size_t position = offset - state.offset;
  const auto part = buffer(slot).subspan(position, size);
  if (position + size > state.done) read_at(state.file, part, offset, "the layer");
  return part;
}

void ReadSlots::shrink() {
  ::madvise(buffers_.bytes().data(), buffers_.bytes().size(), MADV_DONTNEED);
}

}  // namespace forkd::snapshot
