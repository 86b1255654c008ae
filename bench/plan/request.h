#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

// What a capacity planner asks. docs/capacity.md describes each flag.
namespace forkd::bench::plan {

using Seconds = std::chrono::duration<double>;

// As they were typed.
struct Arguments {
  std::vector<std::string> snapshots{"probe"};
  std::vector<std::string> command;
  std::string lifetime = "5s";
  std::string idle;
  double rate = 50;
  std::string objective = "p99=100ms";
  std::string until = "command";

  std::string socket;
  std::vector<std::string> imports;
  std::string host;
  bool no_pools = false;

  std::string duration = "10s";
  std::string warm_up = "1s";
  std::string command_timeout = "60s";
  int64_t steps = 10;
  uint64_t seed = 1;
  std::optional<int64_t> max_sandboxes;
  std::string max_memory;

  std::optional<int64_t> target_cpus;
  std::string target_memory;

  bool json = false;
  bool csv = false;
  std::string out;
};

struct Share {
  std::string snapshot;
  double fraction = 1;  // Of all arrivals.
};

struct Objective {
  double percent = 99;
  double limit_ms = 100;
  bool includes_command = true;  // Otherwise the clock stops when the sandbox is ready.
};

struct Import {
  std::string file;  // Absolute.
  std::string name;  // Empty for the one that the file suggests.
};

struct HostSize {
  uint32_t cpus = 0;
  uint64_t memory_bytes = 0;
};

struct Request {
  std::vector<Share> mix;
  std::vector<std::string> command;
  Seconds lifetime{};
  std::optional<Seconds> idle;  // Without it, the command runs once.
  double rate = 0;              // Arrivals a second, like every rate here.
  Objective objective;

  std::string socket;  // Empty for a daemon of our own.
  std::vector<Import> imports;
  std::string host;
  bool pools = true;

  Seconds duration{};
  Seconds warm_up{};
  Seconds command_timeout{};
  size_t steps = 0;
  uint64_t seed = 0;
  std::optional<uint32_t> max_sandboxes;
  std::optional<uint64_t> max_memory_bytes;

  std::optional<HostSize> target;
};

// An error names the flag, and says how to write it.
Request parse_request(const Arguments& arguments);

// For the names `probe` and `probe-SIZE`, which a daemon of our own builds.
bool is_probe(const std::string& snapshot);
std::optional<uint64_t> probe_memory_bytes(const std::string& snapshot);

}  // namespace forkd::bench::plan
