#pragma once

#include "tests/soak/world.h"

namespace forkd::test {

// A client that stops half way, and keeps its connection open.
class StalledClient {
 public:
  // Successive numbers stall in different ways.
  StalledClient(World& world, uint64_t number);

  // Carries on, unless its daemon has been killed since. Throws if an answer has been lost.
  void wake();

 private:
  World& world_;
  Moment connected_ = now();
  client::Client client_;
  std::string unsent_;
  uint32_t replies_due_ = 0;
};

}  // namespace forkd::test
