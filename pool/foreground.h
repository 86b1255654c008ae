#pragma once

#include <algorithm>
#include <thread>

#include "pool/async.h"

namespace forkd::pool {

// Of each kind. The other half of the CPUs is for clients.
inline size_t refills_at_once() {
  constexpr size_t most = 8;
  static const size_t count = std::clamp<size_t>(std::thread::hardware_concurrency() / 2, 1, most);
  return count;
}

// Counts the launches that a client is waiting for, so that refills can keep out of their way.
class Foreground {
 public:
  using Hold = std::unique_ptr<Foreground, void (*)(Foreground*)>;

  Hold hold() {
    ++launches_;
    return {this, [](Foreground* self) { --self->launches_; }};
  }

  // Returns once no launch is under way, or has been for too long to go on waiting. The first pause is for the
  // client, who has yet to read the reply to the launch that called for this refill.
  Task<> give_way() const {
    constexpr auto pause = std::chrono::microseconds(300);
    constexpr int most_pauses = 20;
    for (int count = 0; count < most_pauses && (count == 0 || launches_ > 0); ++count) co_await sleep_for(pause);
  }

 private:
  size_t launches_ = 0;
};

}  // namespace forkd::pool
