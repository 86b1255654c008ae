#pragma once

#include <filesystem>
#include <functional>
#include <set>
#include <string>
#include <vector>

#include "base/units.h"
#include "bench/own_daemon.h"
#include "bench/probe_client.h"
#include "tests/support/eventually.h"

// These cases run as root inside the emulated host, with probe guests:
//
//   FORKD_EMULATED_MEMORY=512M tools/emulated-host build/bin/jail_test
namespace forkd::test {

constexpr uint64_t guest_bytes = 128 * mib;

// Throws unless the script succeeds.
void run_script(const std::string& script);

// The first line of a file.
std::string line_of(const std::filesystem::path& file);
// The number on the line "NAME 123" of a file such as cpu.stat or /proc/vmstat.
uint64_t counter_in(const std::filesystem::path& file, const std::string& name);

std::filesystem::path cgroup_of(uint32_t pid);

// Changes a file of /proc/sys or /sys until scope exit.
class HostSetting {
 public:
  HostSetting(std::string file, const std::string& value);
  HostSetting(const HostSetting&) = delete;
  HostSetting& operator=(const HostSetting&) = delete;
  ~HostSetting();

 private:
  std::string file_;
  std::string before_;
};

class ProbeDaemon : public bench::OwnDaemon {
 public:
  // Throws anywhere but on the emulated host. Make one before changing anything there.
  ProbeDaemon();

  // Starts the daemon and builds the snapshot "probe", which gets no automatic pool.
  void start_with_probe(const std::vector<std::string>& flags = {}, std::vector<std::string> wrapper = {});
  // Returns the flags that make the daemon read these settings.
  std::vector<std::string> configured(const std::string& toml) const;

  std::filesystem::path folder() const { return std::filesystem::path(state_dir()).parent_path(); }
  // The names of the features that `status` reports as missing, each of which must come with a reason.
  std::set<std::string> missing_features() const;

  template <typename... Numbers>
  std::string ask(const proto::Sandbox& sandbox, const std::string& verb, Numbers... numbers) const {
    client::Client client = connect();
    return bench::run_or_throw(client, sandbox.id(), bench::probe_command(verb, numbers...));
  }
};

// Sends a command and returns the call's ID, without waiting.
uint64_t start_command(client::Client& client, const proto::Sandbox& sandbox, const std::vector<std::string>& argv);

}  // namespace forkd::test
