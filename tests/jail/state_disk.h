#pragma once

#include <sys/mount.h>

#include "base/install_paths.h"
#include "tests/jail/fixture.h"

namespace forkd::test {

// Puts a daemon's state folder on ext4 on a block device in memory. Only one can exist at a time.
class StateDisk {
 public:
  static constexpr uint64_t bytes = 96 * mib;

  explicit StateDisk(const ProbeDaemon& daemon) : folder_(daemon.state_dir()) {
    if (!std::filesystem::exists("/dev/ram0")) {
      run_script(cat("insmod '", shared_file("kernel/modules/kernel/drivers/block/brd.ko.xz"),
                     "' rd_nr=1 rd_size=", bytes / kib));
    }
    run_script(cat("mke2fs -qF -t ext4 -b 4096 -m 0 /dev/ram0; mkdir ", folder_, "; mount /dev/ram0 ", folder_));
  }
  StateDisk(const StateDisk&) = delete;
  StateDisk& operator=(const StateDisk&) = delete;
  ~StateDisk() { ::umount2(folder_.c_str(), MNT_DETACH); }

  static std::string device_number() { return line_of("/sys/block/ram0/dev"); }

 private:
  std::string folder_;
};

}  // namespace forkd::test
