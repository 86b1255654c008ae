#pragma once

#include <poll.h>

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "base/fd.h"
#include "base/units.h"
#include "emulated-host/link.h"

namespace forkd::emulated {

enum class Notice : uint8_t {
  // From the emulated host.
  time_wanted,
  room_wanted,
  started,     // The job runs.
  restarting,  // The daemon has failed, and is started again for the sandboxes that it left running.
  listening,   // The daemon accepts connections.
  exited,      // With the job's exit status. Its output has been sent and its disk synced.
  // To the emulated host.
  time,    // With the nanoseconds since 1970.
  room,    // With the bytes by which the state disk's image can grow.
  signal,  // With its number.
  stop,    // The daemon is to stop in good order, unless it is doing so already.
};

// Carries many byte streams over one link. There is a Relay at each end, and each is used by one thread.
//
// A channel has at most window_bytes under way in each direction, so a reader that stalls holds up only its own
// writer. The process must ignore SIGPIPE.
class Relay {
 public:
  using Clock = std::chrono::steady_clock;
  static constexpr size_t window_bytes = 512 * kib;

  struct Options {
    // Makes this end of a connection that the other side opened. If it throws, that connection is closed.
    std::function<Fd()> connect;
    std::function<void(Notice, uint64_t value)> on_notice;
    // What a departed peer sent is dropped, and the connection closed, when none of it has been read for this long.
    std::optional<Clock::duration> abandon_after;
    // If both sides open connections, one of them must set this. Its own are never abandoned.
    bool inner = false;
  };
  Relay(Fd link, Options options);

  // One-way streams, which both sides set up under the same number, from 0 to 2.
  void attach_source(uint32_t number, Fd source);
  void attach_sink(uint32_t number, Fd sink);
  // A two-way stream.
  void open(Fd socket);
  void notify(Notice notice, uint64_t value = 0);

  // Waits until the relay or one of `others` has work, and does the relay's.
  void step(std::span<pollfd> others = {}, std::optional<Clock::time_point> deadline = std::nullopt);
  // Steps until the one-way streams have ended. Connections get only `patience`, as a client may never read.
  void finish(Clock::duration patience);

  bool link_open() const { return link_.fd() >= 0; }
  size_t channel_count() const { return channels_.size(); }

 private:
  struct Channel {
    Fd fd;
    bool reading = false;
    bool writing = false;
    size_t credit = window_bytes;  // What we may still send.
    Backlog undelivered;
    size_t uncredited = 0;  // Delivered, but the sender has not been told.
    bool sender_ended = false;
    bool peer_departed = false;
    bool patient = false;
    Clock::time_point last_progress;
  };

  void add(uint32_t number, Fd fd, bool reading, bool writing);
  void handle(const Message& message);
  void connect(uint32_t number);
  pollfd interest_of(const Channel& channel) const;
  std::optional<Clock::time_point> abandon_time(const Channel& channel) const;
  void read_from(uint32_t number, Channel& channel);
  void deliver(uint32_t number, Channel& channel);
  void refuse(uint32_t number, Channel& channel);

  static constexpr uint32_t first_connection = 3;
  static constexpr uint32_t inner_bit = 1U << 31;  // Set in the numbers that the inner side chooses.

  Link link_;
  Options options_;
  std::map<uint32_t, Channel> channels_;
  uint32_t next_connection_ = first_connection;
  std::vector<char> read_buffer_;
};

}  // namespace forkd::emulated
