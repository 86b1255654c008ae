#include "guest-init/exec/output_tail.h"

namespace forkd::guest {

void OutputTail::append(proto::Data::Channel channel, std::string_view bytes) {
  // Small writes share a piece, but no piece grows so long that trimming its front would be costly.
  if (pieces_.empty() || pieces_.back().channel != channel || pieces_.back().bytes.size() >= page_bytes) {
    pieces_.push_back({.channel = channel});
  }
  pieces_.back().bytes += bytes;
  bytes_ += bytes.size();

  while (pieces_.size() > max_pieces || bytes_ - pieces_.front().bytes.size() >= max_bytes) {
    bytes_ -= pieces_.front().bytes.size();
    pieces_.pop_front();
  }
  if (bytes_ > max_bytes) {
    pieces_.front().bytes.erase(0, bytes_ - max_bytes);
    bytes_ = max_bytes;
  }
}

}  // namespace forkd::guest
