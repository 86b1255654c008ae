#pragma once

#include <deque>
#include <string>
#include <string_view>

#include "base/units.h"
#include "proto/command.pb.h"

namespace forkd::guest {

// The latest output of a command that nobody reads, in the order in which it was read.
class OutputTail {
 public:
  static constexpr size_t max_bytes = 64 * kib;
  // Bounds the bookkeeping for a command that changes channel with each byte.
  static constexpr size_t max_pieces = 512;

  struct Piece {
    proto::Data::Channel channel;
    std::string bytes;
  };

  void append(proto::Data::Channel channel, std::string_view bytes);
  const std::deque<Piece>& pieces() const { return pieces_; }

 private:
  std::deque<Piece> pieces_;
  size_t bytes_ = 0;
};

}  // namespace forkd::guest
