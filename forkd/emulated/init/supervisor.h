#pragma once

#include <cstdint>
#include <optional>

#include "base/child.h"
#include "base/unix_socket.h"
#include "forkd/emulated/job.h"
#include "forkd/emulated/relay.h"
#include "forkd/emulated/signal_queue.h"

namespace forkd::emulated {

// The work of the emulated host's PID 1: runs the job, relays its streams, keeps the clock right, and reaps.
class Supervisor {
 public:
  Supervisor(Job job, Fd link);

  // Returns when the outside has closed the link.
  void run();

 private:
  void start_job(Fd input);
  void step();
  void hear(Notice notice, uint64_t value);
  void correct_clock(uint64_t outer_time_ns);
  void look_for_listener();
  void reap();
  void end_all_processes();

  Job job_;
  Relay relay_;
  SignalQueue child_signals_{SIGCHLD};
  std::optional<Child> process_;
  std::optional<UnixListener> gateway_;
  std::optional<int> status_;
  bool awaiting_listener_ = false;
  std::optional<Relay::Clock::time_point> time_asked_;
  Relay::Clock::time_point next_time_check_;
};

}  // namespace forkd::emulated
