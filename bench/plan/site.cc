#include "bench/plan/site.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <iostream>
#include <thread>

#include "base/file.h"
#include "base/install_paths.h"
#include "base/units.h"
#include "snapshot/store/snapshot_name.h"
#include "tools/builder/builder.h"

namespace forkd::bench::plan {
namespace {

using namespace std::chrono_literals;

constexpr const char* label_key = "forkd-bench-plan";
constexpr auto site_patience = 60s;

// The ramp is to find the host's limits and not those of the defaults. The guard keeps the host safe.
constexpr std::string_view open_limits = R"(
[limits]
sandboxes = 1000000
growth_reserve = 0
memory_overcommit = 1000000
vcpu_overcommit = 1000000
)";

volatile std::sig_atomic_t interrupted = 0;

std::string daemons_spelling(const std::string& snapshot) {
  return snapshot::try_canonical_name(snapshot).value_or(snapshot);
}

void import_snapshot(const std::string& socket, const Import& given) {
  std::vector<std::string> command{sibling_program("forkctl"), "--socket", socket, "snapshot", "import", given.file};
  if (!given.name.empty()) command.push_back(given.name);
  Child forkctl(command, {.descriptors = {{STDERR_FILENO, STDOUT_FILENO}}, .environment = {"FORKD_API_KEY="}});
  if (forkctl.wait() != 0) {
    fail(ErrorCode::invalid_argument, "cannot import ", printable(given.file),
         "; --import takes a FILE of `forkctl snapshot export`, or NAME=FILE");
  }
}

}  // namespace

void catch_interruptions() {
  struct sigaction action{};
  action.sa_handler = [](int) { interrupted = 1; };
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
    // Only a second Ctrl-C skips the clean-up. The other two often come twice.
    action.sa_flags = static_cast<int>(SA_RESTART | (signal == SIGINT ? SA_RESETHAND : 0));
    struct sigaction earlier{};
    check(::sigaction(signal, &action, &earlier), "catch signals");
    const bool under_nohup = signal == SIGHUP && earlier.sa_handler == SIG_IGN;
    if (under_nohup) check(::sigaction(signal, &earlier, nullptr), "ignore hang-ups");
  }
  // A reader of the progress that goes away must not prevent the clean-up either.
  std::signal(SIGPIPE, [](int) { interrupted = 1; });
}

void throw_if_interrupted() {
  if (interrupted != 0) fail(ErrorCode::cancelled, "interrupted");
}

Site::Site(const Request& request)
    : socket_path_(request.socket),
      run_label_(cat(::getpid(), "-", unix_time_ns())),
      budget_bytes_(request.max_memory_bytes) {
  if (socket_path_.empty()) start_own(request);
  client_ = connect();
  status_ = client_->status();
  if (std::ranges::any_of(status_.features(), [](const auto& feature) { return feature.name() == "Nomad"; })) {
    fail(ErrorCode::invalid_argument, socket_path_,
         " is a gateway's; plan on one of its nodes, with that one's socket");
  }
  reading_ = read(*client_);
  const uint32_t room = status_.max_sandboxes() - std::min(status_.max_sandboxes(), status_.sandboxes());
  ceiling_ = find_ceiling(room, is_own(), request.max_sandboxes);
  if (!status_.admin()) return;
  for (const proto::Pool& pool : client_->list_pools()) {
    if (!pool.automatic()) found_pools_[pool.snapshot()] = {pool.min(), pool.max()};
  }
}

Site::~Site() {
  if (is_own()) return;
  try {
    // An exception may have left the old one amid a call.
    client_ = connect();
    restore_pools();
    await_teardown();
  } catch (const std::exception& error) {
    std::cerr << "forkd-bench: cannot tidy up: " << error.what() << "\n";
    for (const auto& [name, size] : set_pools_) {
      const auto found = found_pools_.find(name);
      std::cerr << "  To restore a pool: forkctl pool "
                << (found == found_pools_.end()
                        ? cat("rm ", name)
                        : cat("set ", name, " --min ", found->second.min, " --max ", found->second.max))
                << "\n";
    }
  }
}

void Site::start_own(const Request& request) {
  for (const Import& given : request.imports) open_file(given.file, O_RDONLY);
  own_.emplace(request.host);
  own_->start({"--config", own_->write_config(open_limits)});
  socket_path_ = own_->socket_path();
  for (const Import& given : request.imports) import_snapshot(socket_path_, given);
  client::Client builders = connect();
  for (const Share& share : request.mix) {
    if (!is_probe(share.snapshot)) continue;
    builder::build_probe(builders, share.snapshot, {.memory_bytes = probe_memory_bytes(share.snapshot)});
  }
}

pid_t Site::daemon_pid() const {
  ucred peer{};
  socklen_t size = sizeof peer;
  client::Client fresh = connect();
  check(::getsockopt(fresh.connection().fd(), SOL_SOCKET, SO_PEERCRED, &peer, &size), "identify the daemon");
  return peer.pid;
}

client::Client Site::connect() const {
  client::Client connected(socket_path_);
  if (const char* key = std::getenv("FORKD_API_KEY"); !is_own() && key != nullptr && *key != '\0') {
    connected.authenticate(key);
  }
  return connected;
}

proto::SandboxOptions Site::sandbox_options() const {
  proto::SandboxOptions options;
  options.set_remove_on_disconnect(true);
  (*options.mutable_labels())[label_key] = run_label_;
  return options;
}

HostReading Site::read(client::Client& client) const {
  const proto::Status status = client.status();
  // The daemon's own figure of available memory is up to a second old.
  HostReading reading = read_host();
  reading.headroom_bytes = status.headroom_bytes();
  reading.available_disk_bytes = status.available_disk_bytes();
  if (status.emulated()) {
    reading.memory_bytes = status.host_memory_bytes();
    reading.available_bytes = status.available_memory_bytes();
  }
  return reading;
}

std::optional<Limit> Site::find_danger(client::Client& client) const {
  return plan::find_danger(reading_, read(client), budget_bytes_);
}

void Site::set_pools(const Pools& pools) {
  for (const auto& [name, size] : pools) {
    client_->set_pool(name, size.min, size.max);
    set_pools_[daemons_spelling(name)] = size;
  }
}

void Site::turn_off_automatic_pools(const std::vector<Share>& mix) {
  for (const Share& share : mix) {
    if (!found_pools_.contains(daemons_spelling(share.snapshot))) set_pools({{share.snapshot, {0, 0}}});
  }
}

void Site::restore_pools() {
  for (auto pool = set_pools_.begin(); pool != set_pools_.end(); pool = set_pools_.erase(pool)) {
    if (const auto found = found_pools_.find(pool->first); found != found_pools_.end()) {
      client_->set_pool(found->first, found->second.min, found->second.max);
    } else {
      client_->remove_pool(pool->first);
    }
  }
}

std::optional<Limit> Site::await_pools() {
  if (set_pools_.empty()) return std::nullopt;
  size_t wanted = 0, most_parked = 0;
  for (const auto& [name, size] : set_pools_) wanted += size.min;
  for (auto deadline = std::chrono::steady_clock::now() + site_patience;; std::this_thread::sleep_for(20ms)) {
    throw_if_interrupted();
    if (auto danger = wanted > ceiling_.sandboxes ? ceiling_.limit : find_danger(*client_)) {
      restore_pools();
      return danger;
    }
    size_t full = 0, parked = 0;
    std::string problem;
    for (const proto::Pool& pool : client_->list_pools()) {
      if (!set_pools_.contains(pool.snapshot())) continue;
      full += pool.parked() >= pool.min() ? 1 : 0;
      parked += pool.parked();
      if (!pool.last_error().empty()) problem = cat(": ", pool.last_error());
    }
    if (full == set_pools_.size()) return std::nullopt;
    const auto now = std::chrono::steady_clock::now();
    if (parked > most_parked) deadline = now + site_patience;
    most_parked = std::max(most_parked, parked);
    if (now > deadline) fail(ErrorCode::timeout, "the daemon does not fill its pools", problem, "; try --no-pools");
  }
}

void Site::apply(const Settings& settings) {
  if (!is_own()) return set_pools(settings.pools);
  // The daemon would remember them, and it is the file that is to be checked. A file without pools is checked with
  // the automatic ones still off.
  if (!settings.pools.empty()) restore_pools();
  own_->start({"--config", own_->write_config(to_toml(settings))});
  client_ = connect();
  for (const auto& [name, size] : settings.pools) set_pools_[daemons_spelling(name)] = size;
}

void Site::await_teardown() {
  const auto deadline = std::chrono::steady_clock::now() + site_patience;
  const auto pause = [&] {
    if (std::chrono::steady_clock::now() > deadline) fail(ErrorCode::timeout, "the daemon does not remove sandboxes");
    std::this_thread::sleep_for(100ms);
  };
  while (!client_->list_sandboxes({{label_key, run_label_}}).empty()) pause();
  // Their processes end after the daemon has forgotten them.
  for (uint64_t before = UINT64_MAX, tasks = read_host().tasks; tasks < before; tasks = read_host().tasks) {
    before = tasks;
    pause();
  }
}

}  // namespace forkd::bench::plan
