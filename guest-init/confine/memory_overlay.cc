#include "guest-init/confine/memory_overlay.h"

#include <fcntl.h>
#include <linux/dm-ioctl.h>
#include <linux/loop.h>
#include <sys/ioctl.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include <array>

#include "base/error.h"
#include "base/file.h"
#include "base/units.h"
#include "guest-init/boot/modules.h"

namespace forkd::guest {
namespace {

constexpr uint64_t sector_bytes = 512;
// Only what is written takes memory.
constexpr uint64_t overlay_bytes = 256 * mib;

std::string make_memory_disk() {
  const Fd memory = make_memory_file("overlay");
  check(::ftruncate(memory.get(), overlay_bytes), "size an overlay");
  const Fd control = open_file("/dev/loop-control", O_RDWR);
  std::string path = cat("/dev/loop", check(::ioctl(control.get(), LOOP_CTL_GET_FREE), "find a loop device"));
  const loop_config config{.fd = static_cast<uint32_t>(memory.get())};
  check(::ioctl(open_file(path, O_RDWR).get(), LOOP_CONFIGURE, &config), "set up ", path);
  return path;
}

// A request to the device mapper, with room for a table of one target.
struct MapperRequest {
  explicit MapperRequest(std::string_view name) { name.copy(header.name, sizeof header.name - 1); }
  void send(int control, unsigned long command) { check(::ioctl(control, command, this), "set up an overlay"); }

  dm_ioctl header{.version = {DM_VERSION_MAJOR}, .data_size = sizeof(MapperRequest), .data_start = sizeof(dm_ioctl)};
  dm_target_spec target{};
  std::array<char, 128> parameters{};
};

}  // namespace

std::string overlay_in_memory(const std::string& device, uint64_t bytes) {
  load_requested_module("dm-snapshot");
  const Fd control = open_file("/dev/mapper/control", O_RDWR);
  const std::string name = cat("forkd-", device.substr(device.rfind('/') + 1));

  MapperRequest create(name);
  create.send(control.get(), DM_DEV_CREATE);

  MapperRequest load(name);
  load.header.target_count = 1;
  load.target = {.length = bytes / sector_bytes, .target_type = "snapshot"};
  // N: the table of changed blocks is not stored.
  cat(device, " ", make_memory_disk(), " N ", page_bytes / sector_bytes)
      .copy(load.parameters.data(), load.parameters.size() - 1);
  load.send(control.get(), DM_TABLE_LOAD);

  // DM_DEV_SUSPEND without DM_SUSPEND_FLAG resumes the device, which activates its table.
  MapperRequest(name).send(control.get(), DM_DEV_SUSPEND);
  return cat("/dev/dm-", minor(create.header.dev));
}

}  // namespace forkd::guest
