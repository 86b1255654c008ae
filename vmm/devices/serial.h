#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "proto/machine.pb.h"

namespace forkd::vmm {

// A 16550 UART that only transmits, into a bounded log.
class Serial {
 public:
  static constexpr size_t log_bytes = size_t{64} * 1024;

  explicit Serial(std::function<void()> interrupt) : interrupt_(std::move(interrupt)) {}

  uint8_t read(uint16_t offset);
  void write(uint16_t offset, uint8_t value);

  // The last log_bytes of output. It is not part of the state: a clone's log starts empty.
  std::string log() const;

  const proto::SerialState& save() const { return state_; }
  void restore(const proto::SerialState& state) { state_ = state; }

 private:
  bool divisor_selected() const;
  void announce_room();

  std::function<void()> interrupt_;
  proto::SerialState state_;
  std::string log_;
};

}  // namespace forkd::vmm
