#include "guest-init/boot/modules.h"

#include <fcntl.h>
#include <sys/syscall.h>
#include <sys/utsname.h>
#include <unistd.h>

#include "base/error.h"
#include "base/file.h"
#include "base/module_index.h"
#include "guest-init/boot/root_tree.h"

namespace forkd::guest {
namespace {

// MODULE_INIT_COMPRESSED_FILE, with which the kernel decompresses the file.
constexpr int compressed_module_flag = 4;

// Returns zero or an errno.
int insert_module(const std::string& path) {
  const Fd file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file) return errno;
  const int flags = path.ends_with(".ko") ? 0 : compressed_module_flag;
  return ::syscall(SYS_finit_module, file.get(), "", flags) == 0 || errno == EEXIST ? 0 : errno;
}

}  // namespace

void load_boot_modules() {
  for (const std::string& name : list_folder("/modules")) {
    const std::string path = cat("/modules/", name);
    if (const int cause = insert_module(path); cause != 0) fail_errno(cause, cat("load the kernel module ", path));
    check(::unlink(path.c_str()), "remove ", path);
  }
}

void become_module_helper() {
  const std::string setting = "/proc/sys/kernel/modprobe";
  // A kernel without modules lacks the setting. The program has no other name, now that the initramfs is gone.
  if (::access(setting.c_str(), F_OK) == 0) write_file(setting, "/proc/1/exe");
}

bool load_requested_module(std::string_view request) {
  utsname names{};
  check(::uname(&names), "read the kernel's release");
  const std::string folder = cat("/lib/modules/", names.release, "/");
  const auto read_index = [&](std::string_view name) {
    const std::string path = cat(folder, name);
    return ::access(path.c_str(), F_OK) == 0 ? read_file(path) : std::string();
  };

  // An alias can stand for several drivers, of which some refuse this machine.
  bool any_loaded = false;
  for (const std::string& file : module_files_for(request, read_index("modules.dep"), read_index("modules.alias"))) {
    if (insert_module(file.starts_with('/') ? file : folder + file) == 0) any_loaded = true;
  }
  return any_loaded;
}

}  // namespace forkd::guest
