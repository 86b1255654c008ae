#pragma once

#include <chrono>
#include <string>
#include <vector>

#include "bench/own_daemon.h"

// Ways to put requests to a daemon.
namespace forkd::bench {

// Lets one request through in each interval. Time that a slow one took is not made up.
class Pace {
 public:
  explicit Pace(std::chrono::microseconds interval) : interval_(interval) {}
  void wait();

 private:
  std::chrono::microseconds interval_;
  std::chrono::steady_clock::time_point due_;
};

// Sends all requests before it reads any reply, and returns the last reply to each. Throws if any fails.
std::vector<proto::Reply> call_at_once(client::Client& client, const std::vector<proto::Request>& requests);
std::vector<proto::Sandbox> create_at_once(client::Client& client, const std::string& snapshot, size_t count);

void await_refills(client::Client& client, uint32_t shells, uint32_t parked);

// Starts the daemon, builds the snapshot "probe" and turns its automatic pool off. Returns once a shell is ready for
// it.
client::Client start_with_probe(OwnDaemon& daemon);

}  // namespace forkd::bench
