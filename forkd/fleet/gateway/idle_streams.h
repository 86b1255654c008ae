#pragma once

#include <chrono>
#include <deque>
#include <memory>

namespace forkd::fleet {

constexpr size_t max_idle_streams = 64;
constexpr std::chrono::seconds max_stream_idle_time{30};

// The connections to one node that have no client now. They stay open to spare the next client a TLS handshake.
template <typename Stream>
class IdleStreams {
 public:
  using Time = std::chrono::steady_clock::time_point;

  // Closes the oldest if there are too many.
  void put(std::unique_ptr<Stream> stream, Time now) {
    if (idle_.size() == max_idle_streams) idle_.pop_front();
    idle_.push_back({std::move(stream), now + max_stream_idle_time});
  }

  // Returns null if none is open. The newest goes first, so that those which the load does not need expire.
  std::unique_ptr<Stream> take() {
    while (!idle_.empty()) {
      std::unique_ptr<Stream> stream = std::move(idle_.back().stream);
      idle_.pop_back();
      if (!stream->is_closed()) return stream;
    }
    return nullptr;
  }

  void close_expired(Time now) {
    while (!idle_.empty() && idle_.front().expiry <= now) idle_.pop_front();
  }
  void close_all() { idle_.clear(); }

 private:
  struct Idle {
    std::unique_ptr<Stream> stream;
    Time expiry;
  };
  std::deque<Idle> idle_;
};

}  // namespace forkd::fleet
