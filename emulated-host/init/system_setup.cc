#include "emulated-host/init/system_setup.h"

#include <fcntl.h>
#include <net/if.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <filesystem>
#include <set>

#include "base/error.h"
#include "base/file.h"
#include "emulated-host/init/ports.h"
#include "emulated-host/job.h"

namespace forkd::emulated {
namespace {

namespace fs = std::filesystem;

void mount_new(const char* type, const std::string& folder, const char* options = "") {
  fs::create_directories(folder);
  check(::mount(type, folder.c_str(), type, 0, options), "mount ", type, " on ", folder);
}

void load_modules() {
  const std::set<fs::path> paths(fs::directory_iterator(modules_folder), {});
  for (const auto& path : paths) {
    check(::syscall(SYS_finit_module, open_file(path, O_RDONLY).get(), "", 0), "load ", path.native());
  }
}

void enter_root(const char* folder) {
  // pivot_root(2) and user namespaces are refused unless the root is the topmost mount on the initramfs's own.
  check(::chdir(folder), "enter the new root");
  check(::mount(".", "/", nullptr, MS_MOVE, nullptr), "move the new root");
  check(::chroot("."), "change the root");
}

void enter_daemon_files() {
  check(::mount(daemon_root_folder, daemon_root_folder, nullptr, MS_BIND, nullptr), "mount the daemon's files");
  enter_root(daemon_root_folder);
  mount_new("tmpfs", "/tmp", "size=90%");
  // mke2fs looks there.
  fs::create_directories("/etc");
  fs::create_symlink("/proc/self/mounts", "/etc/mtab");
}

void enter_outer_files() {
  fs::create_directory("/outside");
  mount_outer_files("/outside");

  // An overlay, because a plain tmpfs would hide a checkout or a test's files under /tmp.
  mount_new("tmpfs", "/scratch", "size=90%");
  fs::create_directory("/scratch/upper");
  fs::create_directory("/scratch/work");
  fs::permissions("/scratch/upper", fs::perms::all | fs::perms::sticky_bit);
  mount_new("overlay", "/outside/tmp", "lowerdir=/outside/tmp,upperdir=/scratch/upper,workdir=/scratch/work");
  enter_root("/outside");
}

void mount_kernel_file_systems() {
  mount_new("proc", "/proc");
  mount_new("sysfs", "/sys");
  mount_new("cgroup2", "/sys/fs/cgroup");
  mount_new("devtmpfs", "/dev");
  mount_new("devpts", "/dev/pts", "ptmxmode=666");
  mount_new("tmpfs", "/dev/shm", "size=90%");
  mount_new("tmpfs", "/run", "mode=755");
  fs::create_symlink("/proc/self/fd", "/dev/fd");
  fs::create_symlink("fd/0", "/dev/stdin");
  fs::create_symlink("fd/1", "/dev/stdout");
  fs::create_symlink("fd/2", "/dev/stderr");
}

void bring_up_loopback() {
  const Fd socket(check(::socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0), "create a socket"));
  ifreq request{};
  std::string_view("lo").copy(request.ifr_name, IFNAMSIZ);
  request.ifr_flags = IFF_UP;
  check(::ioctl(socket.get(), SIOCSIFFLAGS, &request), "bring up the loopback interface");
}

void raise_limits() {
  constexpr rlim_t most_descriptors = rlim_t{1} << 20;  // The kernel's fs.nr_open.
  const rlimit descriptors{most_descriptors, most_descriptors};
  check(::setrlimit(RLIMIT_NOFILE, &descriptors), "raise the descriptor limit");
  const rlimit unlimited{RLIM_INFINITY, RLIM_INFINITY};
  check(::setrlimit(RLIMIT_MEMLOCK, &unlimited), "raise the locked memory limit");
}

}  // namespace

void set_up_system(bool for_daemon) {
  mount_new("devtmpfs", "/dev");
  load_modules();
  (for_daemon ? enter_daemon_files : enter_outer_files)();
  mount_kernel_file_systems();
  // The outer machine's modprobe would search for another kernel's modules, slowly and in vain.
  write_file("/proc/sys/kernel/modprobe", "\n");
  write_file("/proc/sys/kernel/hostname", "emulated-host");
  bring_up_loopback();
  raise_limits();
}

void mount_state_disk() {
  fs::create_directories(inner_state_dir);
  // With `discard`, deleting a snapshot frees its space on the outer machine.
  check(::mount("/dev/vda", inner_state_dir, "ext4", MS_NOATIME, "discard"),
        "mount emulated-host.img (e2fsck may mend it)");
}

void unmount_state_disk() {
  check(::syncfs(open_file(inner_state_dir, O_RDONLY | O_DIRECTORY).get()), "sync the state disk");
  // Lazily, since the kernel may not yet have let go of the files of a dead process's io_uring.
  check(::umount2(inner_state_dir, MNT_DETACH), "unmount the state disk");
}

}  // namespace forkd::emulated
