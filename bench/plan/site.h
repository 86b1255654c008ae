#pragma once

#include <chrono>
#include <optional>

#include "bench/own_daemon.h"
#include "bench/plan/advice.h"
#include "bench/plan/guard.h"

namespace forkd::bench::plan {

// After this, the first SIGINT, SIGTERM or SIGHUP makes throw_if_interrupted() throw, so that destructors run.
void catch_interruptions();
void throw_if_interrupted();

// The daemon under test: one of our own, or a running one, which the destructor leaves as it was found.
class Site {
 public:
  explicit Site(const Request& request);
  Site(const Site&) = delete;
  Site& operator=(const Site&) = delete;
  ~Site();

  bool is_own() const { return own_.has_value(); }
  bool is_emulated() const { return status_.emulated() || cpu_is_emulated(); }
  // From before any load.
  const proto::Status& first_status() const { return status_; }
  const Ceiling& ceiling() const { return ceiling_; }
  pid_t daemon_pid() const;

  // With $FORKD_API_KEY, for a running daemon.
  client::Client connect() const;
  client::Client& client() { return client_.value(); }
  // They tie a sandbox to its connection, so that none outlives even a planner that is killed.
  proto::SandboxOptions sandbox_options() const;

  // These two may be called from any thread, with a client of its own.
  HostReading read(client::Client& client) const;
  std::optional<Limit> find_danger(client::Client& client) const;

  void set_pools(const Pools& pools);
  // They would serve claims where forks are to be measured, and hold memory that no setting accounts for.
  void turn_off_automatic_pools(const std::vector<Share>& mix);
  // Returns once they are full, or with what keeps them from it.
  std::optional<Limit> await_pools();
  // Restarts our own daemon with these as its configuration file. A running daemon gets the pools alone.
  void apply(const Settings& settings);
  // Returns once the sandboxes of closed connections have gone, and the kernel has their memory back.
  void await_teardown();

 private:
  void start_own(const Request& request);
  void restore_pools();

  std::optional<OwnDaemon> own_;
  std::string socket_path_;
  std::string run_label_;
  std::optional<uint64_t> budget_bytes_;
  std::optional<client::Client> client_;
  proto::Status status_;
  HostReading reading_;
  Ceiling ceiling_;
  Pools found_pools_;
  Pools set_pools_;  // Like the former, by the daemon's spelling of each name.
};

}  // namespace forkd::bench::plan
