#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "base/child.h"
#include "base/unix_socket.h"
#include "emulated-host/job.h"
#include "emulated-host/relay.h"
#include "emulated-host/signal_queue.h"

namespace forkd::emulated {

// The work of the emulated host's PID 1: runs the job, relays its streams, keeps the clock right, and reaps.
//
// It never turns the machine off under a daemon's sandboxes unless it is forced to. If the outside goes, it has the
// daemon stop in good order, and if the daemon fails and leaves VMs, it starts another to adopt them.
class Supervisor {
 public:
  Supervisor(Job job, Fd link);

  // Returns when the outside has closed the link.
  void run();

 private:
  void start_job();
  void follow_daemon();
  bool leaves_processes();
  void step(std::optional<Relay::Clock::time_point> deadline = std::nullopt);
  void hear(Notice notice, uint64_t value);
  void correct_clock(uint64_t outer_time_ns);
  void look_for_listener();
  void reap();
  void end_all_processes();

  Job job_;
  Relay relay_;
  SignalQueue child_signals_{SIGCHLD};
  std::array<Fd, 3> streams_;  // The job's ends of its standard streams.
  std::optional<Child> process_;
  std::optional<UnixListener> uplink_;
  std::optional<int> status_;
  bool awaiting_listener_ = false;
  bool stop_wanted_ = false;
  bool forced_ = false;
  std::optional<uint64_t> room_asked_;  // With what unbacked_bytes() said then.
  Relay::Clock::time_point next_room_check_;
  std::optional<Relay::Clock::time_point> time_asked_;
  Relay::Clock::time_point next_time_check_;
};

}  // namespace forkd::emulated
