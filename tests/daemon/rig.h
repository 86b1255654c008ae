#pragma once

#include <catch2/catch.hpp>
#include <csignal>
#include <functional>
#include <set>
#include <thread>

#include "base/file.h"
#include "base/units.h"
#include "bench/own_daemon.h"
#include "tests/support/eventually.h"
#include "tests/support/temp_dir.h"
#include "tools/builder/builder.h"

// Waits for a condition, under a deadline that only a fault should reach.
#define EVENTUALLY(...) REQUIRE(forkd::test::eventually([&] { return __VA_ARGS__; }))
// Expects a forkd::Error with this code, and with `text` in its message.
#define CHECK_FAILS(expression, code, text) \
  CHECK_THAT(forkd::test::failure_of([&] { (expression); }, forkd::ErrorCode::code), Catch::Contains(text))
// Expects a Refusal for want of this resource, which a retry could overcome.
#define CHECK_REFUSED(expression, resource) CHECK(forkd::test::refusal_of([&] { (expression); }) == (resource))

namespace forkd::test {

using namespace std::chrono_literals;
using client::Client;
using proto::Sandbox;

constexpr uint64_t probe_bytes = 128 * mib;
constexpr uint32_t pages_per_mib = 256;

// The message, or nothing if the action succeeds. An error with another code passes through.
std::string failure_of(const std::function<void()>& action, ErrorCode code);
// The resource, followed by " for good" if no retry can succeed.
std::string refusal_of(const std::function<void()>& action);

struct Setup {
  std::string config;  // TOML, with dotted keys in place of tables.
  std::vector<std::string> flags;
  std::vector<std::string> wrapper;
  std::string automatic_pool_idle = "0";
};

// What the daemon holds on the host.
struct Footprint {
  size_t processes = 0;
  size_t descriptors = 0;
  std::set<std::string> files;
};

struct ProgramResult {
  int status = 0;
  std::string output;  // Standard output and error.
};

// A daemon with the golden snapshot `probe`. It keeps no shells and no automatic pools unless the setup says so, which
// makes counts exact. It has several event loops, however few CPUs there are.
class Rig {
 public:
  static constexpr size_t loops = 3;

  explicit Rig(const Setup& setup = {});
  Rig(const Rig&) = delete;
  Rig& operator=(const Rig&) = delete;
  ~Rig();

  // Stops the daemon first, if it runs.
  void start(const Setup& setup = {});
  Client& admin() { return admin_.value(); }
  Client tenant(const std::string& name);

  std::string create(const std::string& snapshot = "probe") { return admin().create(snapshot).id(); }
  bool answers(const std::string& id) { return admin().run(id, {"ping"}).out == "pong\n"; }
  void write(const std::string& id, uint32_t first_page, uint32_t pages, uint32_t seed);
  std::string checksum(const std::string& id, uint32_t first_page, uint32_t pages);
  // Returns the call once the guest has begun to spin.
  uint64_t hang(const std::string& id);
  Sandbox::State state(const std::string& id) { return admin().inspect(id).state(); }
  // Commits a fork of `probe` that has written so many pages, and returns their checksum.
  std::string publish(const std::string& name, uint32_t pages, uint32_t seed);
  // Flips a byte in the middle of the snapshot's own pages.
  void damage(const std::string& snapshot_id) const;
  uint64_t metric(const std::string& name_and_labels);
  ProgramResult forkctl(std::vector<std::string> arguments) const;

  // The zygotes and the VMs, those of earlier daemons included.
  std::vector<pid_t> processes() const;
  // The running daemon's zygotes, and all other processes.
  std::vector<pid_t> zygotes() const;
  std::vector<pid_t> vms() const;
  Footprint footprint() const;
  // Taken with no sandbox left, after one has come and gone.
  Footprint baseline();
  void require_back_at(const Footprint& before);

  bench::OwnDaemon daemon;
  TempDir scratch;

 private:
  std::optional<Client> admin_;
};

proto::SandboxOptions patient();
proto::SandboxOptions expiring(std::chrono::milliseconds ttl, proto::OnTimeout action = proto::ON_TIMEOUT_REMOVE);
proto::UpdateRequest new_ttl(const std::string& id, std::chrono::milliseconds ttl);
proto::Request create_request(const proto::SandboxOptions& options = {}, const std::string& key = "");
proto::Request exec_request(const std::string& id, const std::vector<std::string>& argv);
proto::Request commit_request(const std::string& id, const std::string& name);
proto::Request boot_request(const proto::SandboxOptions& options = {});
// Waits for the call's last reply, which may be an Error.
proto::Reply last_reply(Client& client, uint64_t call);
// The same, but throws an Error.
proto::Reply outcome(Client& client, uint64_t call);

void send_signal(pid_t pid, int signal);
std::chrono::nanoseconds cpu_time(pid_t pid);
ProgramResult run_program(const std::vector<std::string>& arguments, const std::string& input = "");

}  // namespace forkd::test
