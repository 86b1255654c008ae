#include "bench/plan/request.h"

#include <algorithm>
#include <filesystem>
#include <set>

#include "base/error.h"
#include "base/number.h"
#include "base/units.h"
#include "snapshot/store/snapshot_name.h"

namespace forkd::bench::plan {
namespace {

constexpr std::string_view probe_prefix = "probe-";

template <typename... Parts>
[[noreturn]] void reject(const Parts&... parts) {
  fail(ErrorCode::invalid_argument, parts...);
}

template <typename Parse>
auto parse_flag(std::string_view flag, const std::string& text, Parse parse) {
  try {
    return parse(text);
  } catch (const Error& error) {
    reject(flag, ": ", error.what());
  }
}

// Zero if it is not one.
double positive_number(std::string_view text) {
  constexpr double largest = 1e9;
  return parse_number<double>(text, 0, largest).value_or(0);
}

uint32_t count_within(std::string_view flag, int64_t count, int64_t most) {
  if (count < 1 || count > most) reject(flag, " must be from 1 to ", most);
  return count;
}

Seconds positive_duration(const std::string& text) {
  const Seconds duration = parse_duration(text);
  if (duration == Seconds::zero()) reject("it must be longer than zero");
  return duration;
}

uint64_t positive_size(const std::string& text) {
  const uint64_t bytes = parse_size(text);
  if (bytes < mib) reject("it must be at least 1M; a bare number counts bytes");
  return bytes;
}

std::vector<Share> parse_mix(const std::vector<std::string>& entries) {
  if (entries.empty()) reject("--snapshot: name at least one");
  std::vector<Share> mix;
  std::set<std::string> seen;
  double total = 0;
  for (const std::string& entry : entries) {
    const size_t equals = entry.find('=');
    const std::string name = entry.substr(0, equals);
    const double weight = equals == std::string::npos ? 1 : positive_number(entry.substr(equals + 1));
    if (weight == 0) reject("--snapshot: '", printable(entry), "' needs a weight above zero, as in base=3");
    const std::string canonical =
        snapshot::is_snapshot_id(name) ? name : parse_flag("--snapshot", name, snapshot::canonical_name);
    if (!seen.insert(canonical).second) reject("--snapshot: ", name, " is named twice");
    mix.push_back({name, weight});
    total += weight;
  }
  for (Share& share : mix) share.fraction /= total;
  return mix;
}

Objective parse_objective(const std::string& text) {
  constexpr double least_percent = 50, most_percent = 99.99;
  const size_t equals = text.find('=');
  if (!text.starts_with('p') || equals == std::string::npos) reject("write it like p99=100ms");
  const double percent = positive_number(text.substr(1, equals - 1));
  if (percent < least_percent || percent > most_percent) reject("the percentile must be from p50 to p99.99");
  const std::string limit = text.substr(equals + 1);
  // Elsewhere a bare number counts seconds, which nobody who writes p99=100 means.
  if (positive_number(limit) > 0) reject("give the time a unit, as in p99=100ms");
  positive_duration(limit);
  return {.percent = percent, .limit_ms = static_cast<double>(parse_duration(limit).count())};
}

// FILE, or NAME=FILE. An absolute path cannot pass for a flag of forkctl's.
Import parse_import(const std::string& text) {
  const size_t equals = text.find('=');
  const bool named = equals != std::string::npos && snapshot::try_canonical_name(text.substr(0, equals));
  const std::string file = named ? text.substr(equals + 1) : text;
  if (file.empty()) reject("--import takes FILE or NAME=FILE");
  return {std::filesystem::absolute(file), named ? text.substr(0, equals) : ""};
}

void parse_daemon(const Arguments& arguments, Request& request) {
  request.socket = arguments.socket;
  for (const std::string& text : arguments.imports) request.imports.push_back(parse_import(text));
  request.pools = !arguments.no_pools;
  if (!request.socket.empty()) {
    if (!request.imports.empty() || !arguments.host.empty()) {
      reject("--import and --host are for a daemon of the planner's own, and do not go with --socket");
    }
    return;
  }
  for (const Share& share : request.mix) {
    if (is_probe(share.snapshot)) {
      parse_flag("--snapshot", share.snapshot, probe_memory_bytes);
    } else if (request.imports.empty()) {
      reject("the planner's own daemon has no snapshot ", share.snapshot,
             "; bring it with --import FILE, use a running daemon with --socket, or name probe or probe-SIZE");
    }
  }
  if (!request.imports.empty() && std::ranges::all_of(request.mix, is_probe, &Share::snapshot)) {
    reject("name the snapshots of --import with --snapshot");
  }
  // The probe guest runs on any KVM, also where Linux needs the emulated host.
  request.host = !arguments.host.empty() ? arguments.host : request.imports.empty() ? "kvm" : "auto";
  if (request.host != "auto" && request.host != "kvm" && request.host != "emulated") {
    reject("--host must be auto, kvm or emulated");
  }
}

}  // namespace

bool is_probe(const std::string& snapshot) {
  return snapshot == "probe" || snapshot.starts_with(probe_prefix);
}

std::optional<uint64_t> probe_memory_bytes(const std::string& snapshot) {
  if (!snapshot.starts_with(probe_prefix)) return std::nullopt;
  return positive_size(snapshot.substr(probe_prefix.size()));
}

Request parse_request(const Arguments& arguments) {
  constexpr double least_rate = 0.01, most_rate = 1e6;
  constexpr int64_t most_steps = 100, most_sandboxes = 1'000'000, most_cpus = 8192;
  Request request;
  request.mix = parse_mix(arguments.snapshots);
  request.command = arguments.command;
  if (request.command.empty()) {
    const bool probes = std::ranges::all_of(request.mix, is_probe, &Share::snapshot);
    request.command = {probes ? "ping" : "true"};
  }
  request.lifetime = parse_flag("--lifetime", arguments.lifetime, parse_duration);
  if (!arguments.idle.empty()) request.idle = parse_flag("--idle", arguments.idle, parse_duration);
  request.rate = arguments.rate;
  if (!(request.rate >= least_rate && request.rate <= most_rate)) reject("--rate must be from 0.01 to 1000000");
  request.objective = parse_flag("--objective", arguments.objective, parse_objective);
  if (arguments.until != "ready" && arguments.until != "command") reject("--until must be ready or command");
  request.objective.includes_command = arguments.until == "command";
  parse_daemon(arguments, request);

  request.duration = parse_flag("--duration", arguments.duration, positive_duration);
  request.warm_up = parse_flag("--warm-up", arguments.warm_up, parse_duration);
  request.command_timeout = parse_flag("--command-timeout", arguments.command_timeout, positive_duration);
  request.steps = count_within("--steps", arguments.steps, most_steps);
  request.seed = arguments.seed;
  if (arguments.max_sandboxes) {
    request.max_sandboxes = count_within("--max-sandboxes", *arguments.max_sandboxes, most_sandboxes);
  }
  if (!arguments.max_memory.empty()) {
    request.max_memory_bytes = parse_flag("--max-memory", arguments.max_memory, positive_size);
  }

  if (arguments.target_cpus.has_value() == arguments.target_memory.empty()) {
    reject("--target-cpus and --target-memory describe one host; give both");
  }
  if (arguments.target_cpus) {
    request.target = {count_within("--target-cpus", *arguments.target_cpus, most_cpus),
                      parse_flag("--target-memory", arguments.target_memory, positive_size)};
  }
  if (arguments.json && arguments.csv) reject("print either --json or --csv; --out FOLDER writes both");
  return request;
}

}  // namespace forkd::bench::plan
