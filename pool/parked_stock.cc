#include "pool/parked_stock.h"

namespace forkd::pool {

const snapshot::MemoryImage* ParkedStock::image() const {
  return parked_.empty() ? nullptr : parked_.front().launched.vm->image();
}

void ParkedStock::add(ParkedVm parked) {
  private_bytes_ += parked.private_bytes;
  parked_.push_back(std::move(parked));
}

Launched ParkedStock::take_newest() {
  ParkedVm newest = std::move(parked_.back());
  parked_.pop_back();
  private_bytes_ -= newest.private_bytes;
  return std::move(newest.launched);
}

void ParkedStock::drop_oldest() {
  private_bytes_ -= parked_.front().private_bytes;
  parked_.pop_front();
}

bool ParkedStock::drop_dead() {
  constexpr size_t most_checks = 256;
  const size_t before = size();
  for (size_t checks = std::min(before, most_checks); checks > 0; --checks) {
    next_checked_ %= size();
    const auto checked = parked_.begin() + static_cast<ptrdiff_t>(next_checked_);
    if (checked->launched.vm->has_ended()) {
      private_bytes_ -= checked->private_bytes;
      parked_.erase(checked);
    } else {
      ++next_checked_;
    }
  }
  return size() < before;
}

void ParkedStock::clear() {
  while (!parked_.empty()) drop_oldest();
  for (const RefillPtr& refill : refills_) {
    refill->cancelled = true;
    post_to(refill->loop, [refill] {
      if (const auto vm = refill->vm.lock()) vm->stop(Error(ErrorCode::cancelled, "its pool no longer wants it"));
    });
  }
}

}  // namespace forkd::pool
