#pragma once

#include "bench/own_daemon.h"
#include "tests/support/temp_dir.h"

namespace forkd::test {

// A daemon that runs Linux, driven through forkctl. Its state is all of one case's making, so it can be searched.
class BuildHost {
 public:
  struct Result {
    int status = 0;
    std::string out;
    std::string err;
  };

  BuildHost() { start(); }

  Result attempt(std::vector<std::string> arguments) const;
  // Returns standard output without its last newline. Throws unless forkctl succeeds.
  std::string forkctl(const std::vector<std::string>& arguments) const;
  std::string shell(const std::string& sandbox, const std::string& script) const {
    return forkctl({"exec", sandbox, "--", "sh", "-ec", script});
  }

  // These three stop the daemon, and only the last starts it again.

  // Whether the log, a file of the state folder or a decompressed page of any layer holds each text.
  std::vector<bool> search_state(const std::vector<std::string>& texts);
  // What e2fsck finds in a snapshot's disk.
  std::string check_disk(const std::string& snapshot);
  void add_unknown_cpu_feature(const std::string& snapshot_id);

  void start() {
    daemon.start(
        {"--log-level", "debug", "--shells", "0", "--config", daemon.write_config("limits.memory_pressure = 100")});
    copy_.reset();
  }

  bench::OwnDaemon daemon{"auto"};

 private:
  // The state folder, or a copy of it if that lies inside the emulated host's disk.
  std::string readable_state();
  std::string emulated_disk() const { return daemon.state_dir() + "/emulated-host.img"; }

  std::optional<TempDir> copy_;
};

}  // namespace forkd::test
