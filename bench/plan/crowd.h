#pragma once

#include <chrono>
#include <deque>
#include <map>
#include <queue>

#include "bench/plan/site.h"

namespace forkd::bench::plan {

using Clock = std::chrono::steady_clock;

inline Clock::time_point after(Clock::time_point time, Seconds span) {
  return time + std::chrono::duration_cast<Clock::duration>(span);
}

inline double ms_since(Clock::time_point time) {
  return std::chrono::duration<double, std::milli>(Clock::now() - time).count();
}

// One arrival, and what became of it.
struct Visit {
  enum class State : uint8_t { creating, first_command, idle, later_command, gone };

  size_t snapshot = 0;  // In the mix.
  Clock::time_point scheduled;
  bool stays = false;  // Idles after its first command, until it is given a life.

  State state = State::creating;
  std::string sandbox;
  Clock::time_point command_due;
  double lag_ms = 0;
  double ready_ms = never_ms;
  double done_ms = never_ms;
  bool claimed = false;
  std::string refusal;  // The resource.
  std::string failure;
  std::string output;  // The end of the latest command's.
};

// Takes sandboxes through their lives, on one thread that never waits for a reply. All go when this object does.
class Crowd {
 public:
  // `open_calls` is about the most that there may be. Arrivals beyond `limit` count as refused, and are not sent.
  Crowd(const Site& site, const Request& request, double open_calls, std::optional<uint32_t> limit = std::nullopt);

  void arrive(size_t snapshot, Clock::time_point scheduled, bool stays);
  // For a visit that stays.
  void give_life(size_t visit, Clock::time_point next_command, Clock::time_point end);
  // Sends what is due, and takes replies. Returns after the first of those, or at `until`.
  void work(Clock::time_point until);

  const std::deque<Visit>& visits() const { return visits_; }
  uint32_t held() const { return held_; }          // Alive, or being created.
  uint32_t starting() const { return starting_; }  // Not yet through their first command.

  struct Command {
    Clock::time_point due;
    double took_ms;
  };
  const std::vector<Command>& later_commands() const { return later_commands_; }
  // Visits whose later command failed, with the time.
  const std::vector<std::pair<Clock::time_point, size_t>>& losses() const { return losses_; }

 private:
  struct Line {
    client::Client client;
    std::map<uint64_t, size_t> calls;  // The visit of each.
  };
  struct Timer {
    Clock::time_point due;
    size_t visit;
    bool ends_life;
    bool operator<(const Timer& other) const { return due > other.due; }
  };

  void send(size_t visit, proto::Request request, bool wants_reply);
  void run_command(size_t visit, Visit::State state);
  void fire(const Timer& timer);
  void take_reply(size_t index, const proto::Reply& reply);
  void end_command(size_t index);
  void leave(size_t index);

  const Request& request_;
  proto::SandboxOptions options_;
  proto::Command command_;
  std::optional<uint32_t> limit_;
  std::vector<Line> lines_;
  std::deque<Visit> visits_;
  std::priority_queue<Timer> timers_;
  std::vector<Command> later_commands_;
  std::vector<std::pair<Clock::time_point, size_t>> losses_;
  uint32_t held_ = 0;
  uint32_t starting_ = 0;
};

}  // namespace forkd::bench::plan
