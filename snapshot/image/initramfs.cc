#include "snapshot/image/initramfs.h"

#include <algorithm>
#include <array>
#include <filesystem>
#include <iterator>
#include <map>
#include <set>
#include <sstream>

#include "base/error.h"
#include "base/file.h"
#include "snapshot/image/archive_reader.h"
#include "snapshot/image/cpio.h"

namespace forkd::image {
namespace {

struct Driver {
  const char* module;
  bool required;
};
constexpr std::array<Driver, 7> guest_drivers{{
    {"virtio_mmio", true},
    {"virtio_blk", true},
    {"vsock", true},
    {"vmw_vsock_virtio_transport", true},
    {"virtio_rng", false},
    {"virtio_balloon", false},
    {"ext4", true},
}};

// "kernel/drivers/virtio-rng.ko.xz" gives "virtio-rng".
std::string module_stem(std::string_view path) {
  path.remove_prefix(path.rfind('/') + 1);
  return std::string(path.substr(0, path.find('.')));
}

// The kernel makes no difference between a dash and an underscore.
std::string module_name(std::string_view path) {
  std::string name = module_stem(path);
  std::ranges::replace(name, '-', '_');
  return name;
}

// Reads modules.dep or modules.builtin. Each line holds a module's path, then all that it needs, the deepest last.
std::map<std::string, std::vector<std::string>> read_module_list(const std::string& path) {
  if (!std::filesystem::exists(path)) {
    fail(ErrorCode::not_found, path, " is missing; --modules takes a kernel's lib/modules/RELEASE, after depmod");
  }
  std::string text = read_file(path);
  std::ranges::replace(text, ':', ' ');
  std::map<std::string, std::vector<std::string>> modules;
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    std::istringstream words(line);
    const std::vector<std::string> paths(std::istream_iterator<std::string>(words), {});
    if (!paths.empty()) modules.emplace(module_name(paths.front()), paths);
  }
  return modules;
}

}  // namespace

std::vector<std::string> boot_modules(const std::string& modules_folder) {
  const auto loadable = read_module_list(modules_folder + "/modules.dep");
  const auto built_in = read_module_list(modules_folder + "/modules.builtin");
  std::vector<std::string> order;
  std::set<std::string> seen;
  for (const Driver& driver : guest_drivers) {
    if (const auto found = loadable.find(driver.module); found != loadable.end()) {
      std::copy_if(found->second.rbegin(), found->second.rend(), std::back_inserter(order),
                   [&](const std::string& path) { return seen.insert(path).second; });
    } else if (driver.required && !built_in.contains(driver.module)) {
      fail(ErrorCode::unsupported, "the kernel of ", modules_folder, " lacks ", driver.module,
           "; configure it as a module or built in");
    }
  }
  return order;
}

std::string make_initramfs(const std::string& init_program, const std::string& modules_folder) {
  CpioWriter archive;
  archive.add_file("init", read_file(init_program), 0755);
  archive.add_character_device("dev/console", 5, 1);
  archive.add_folder("modules");
  if (!modules_folder.empty()) {
    int position = 0;
    for (const std::string& path : boot_modules(modules_folder)) {
      ++position;
      archive.add_file(cat("modules/", position / 10, position % 10, "-", module_stem(path), ".ko"),
                       read_decompressed(std::filesystem::path(modules_folder) / path));
    }
  }
  return archive.finish();
}

}  // namespace forkd::image
