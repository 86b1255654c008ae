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
  return std::erase_if(parked_, [this](const ParkedVm& parked) {
           const bool dead = parked.launched.vm->has_ended();
           if (dead) private_bytes_ -= parked.private_bytes;
           return dead;
         }) > 0;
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
