#include "emulated-host/jail/confinement.h"

#include <fcntl.h>
#include <linux/capability.h>
#include <linux/landlock.h>
#include <sched.h>
#include <seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <filesystem>
#include <memory>

#include "base/error.h"
#include "base/fd.h"

namespace forkd::emulated {
namespace {

void drop_capabilities() {
  __user_cap_header_struct header{.version = _LINUX_CAPABILITY_VERSION_3};
  std::array<__user_cap_data_struct, _LINUX_CAPABILITY_U32S_3> none{};
  check(::syscall(SYS_capset, &header, none.data()), "drop capabilities");
}

void restrict_files(const AllowedFiles& files) {
  // All rights of Landlock's first version. The filter denies the calls that later ones cover.
  const landlock_ruleset_attr handled{.handled_access_fs = (LANDLOCK_ACCESS_FS_MAKE_SYM << 1) - 1};
  const Fd rules(static_cast<int>(
      check(::syscall(SYS_landlock_create_ruleset, &handled, sizeof handled, 0), "create Landlock's rules")));
  const auto allow = [&](const std::string& path, uint64_t access) {
    const Fd object(::open(path.c_str(), O_PATH | O_CLOEXEC));
    if (!object) return;
    if (std::filesystem::is_directory(path)) access |= LANDLOCK_ACCESS_FS_READ_DIR;
    const landlock_path_beneath_attr rule{.allowed_access = access | LANDLOCK_ACCESS_FS_READ_FILE,
                                          .parent_fd = object.get()};
    check(::syscall(SYS_landlock_add_rule, rules.get(), LANDLOCK_RULE_PATH_BENEATH, &rule, 0), "allow ", path);
  };
  for (const std::string& path : files.readable) allow(path, LANDLOCK_ACCESS_FS_EXECUTE);
  for (const std::string& path : files.writable) allow(path, LANDLOCK_ACCESS_FS_WRITE_FILE);
  check(::syscall(SYS_landlock_restrict_self, rules.get(), 0), "restrict files with Landlock");
}

void restrict_calls() {
  const auto must = [](int result) {
    if (result < 0) fail_errno(-result, "install QEMU's seccomp filter");
  };
  // ENOSYS makes QEMU and its libraries fall back to an older call, as from io_uring or clone3.
  const std::unique_ptr<void, void (*)(scmp_filter_ctx)> filter(::seccomp_init(SCMP_ACT_ERRNO(ENOSYS)),
                                                                ::seccomp_release);
  if (!filter) fail(ErrorCode::unsupported, "this kernel has no seccomp filters, which QEMU's jail needs");
  const auto allow = [&](std::initializer_list<int> calls) {
    for (const int call : calls) must(::seccomp_rule_add_array(filter.get(), SCMP_ACT_ALLOW, call, 0, nullptr));
  };
  const auto allow_if = [&](int call, unsigned argument, uint32_t mask, uint32_t value) {
    const scmp_arg_cmp condition{argument, SCMP_CMP_MASKED_EQ, mask, value};
    must(::seccomp_rule_add_array(filter.get(), SCMP_ACT_ALLOW, call, 1, &condition));
  };

  // Starting. QEMU then adds a filter of its own, which forbids execve(2).
  allow({SYS_execve, SYS_arch_prctl, SYS_set_tid_address, SYS_set_robust_list, SYS_rseq, SYS_prctl, SYS_seccomp,
         SYS_exit, SYS_exit_group});
  // Files. Landlock's first version lets O_TRUNC empty a file that is opened for reading.
  allow_if(SYS_openat, 2, O_TRUNC, 0);
  allow({SYS_access, SYS_faccessat, SYS_faccessat2, SYS_readlink, SYS_readlinkat, SYS_getcwd, SYS_getdents64, SYS_stat,
         SYS_fstat, SYS_newfstatat, SYS_statx, SYS_statfs, SYS_fstatfs});
  // Descriptors that it has. It gets no ioctl, and no fcntl that would direct a signal at another process.
  allow({SYS_read,      SYS_write,     SYS_readv,       SYS_writev,      SYS_pread64,    SYS_pwrite64,
         SYS_preadv,    SYS_pwritev,   SYS_preadv2,     SYS_pwritev2,    SYS_lseek,      SYS_fsync,
         SYS_fdatasync, SYS_fallocate, SYS_close,       SYS_dup,         SYS_dup2,       SYS_dup3,
         SYS_sendmsg,   SYS_recvmsg,   SYS_getsockname, SYS_getpeername, SYS_getsockopt, SYS_shutdown});
  for (const uint32_t command :
       {F_GETFD, F_SETFD, F_GETFL, F_SETFL, F_DUPFD_CLOEXEC, F_GETLK, F_SETLK, F_OFD_GETLK, F_OFD_SETLK}) {
    allow_if(SYS_fcntl, 1, UINT32_MAX, command);
  }
  // Its event loop.
  allow({SYS_pipe2, SYS_eventfd2, SYS_signalfd4, SYS_poll, SYS_ppoll, SYS_epoll_create1, SYS_epoll_ctl, SYS_epoll_wait,
         SYS_epoll_pwait, SYS_nanosleep, SYS_clock_nanosleep, SYS_restart_syscall});
  // Memory, and its own threads and signals.
  allow({SYS_brk, SYS_mmap, SYS_munmap, SYS_mremap, SYS_mprotect, SYS_madvise, SYS_memfd_create, SYS_membarrier,
         SYS_futex, SYS_sched_yield, SYS_rt_sigaction, SYS_rt_sigprocmask, SYS_rt_sigreturn, SYS_rt_sigtimedwait,
         SYS_sigaltstack});
  allow_if(SYS_clone, 0, CLONE_THREAD, CLONE_THREAD);
  allow_if(SYS_tgkill, 0, UINT32_MAX, ::getpid());
  allow_if(SYS_prlimit64, 0, UINT32_MAX, 0);
  // Facts.
  allow({SYS_getpid, SYS_gettid, SYS_getuid, SYS_geteuid, SYS_getgid, SYS_getegid, SYS_uname, SYS_sysinfo,
         SYS_getrandom, SYS_clock_gettime, SYS_clock_getres, SYS_gettimeofday, SYS_time, SYS_sched_getaffinity});
  must(::seccomp_load(filter.get()));
}

}  // namespace

bool has_landlock() {
  return ::syscall(SYS_landlock_create_ruleset, nullptr, 0, LANDLOCK_CREATE_RULESET_VERSION) > 0;
}

void confine(const AllowedFiles& files) {
  // Without this, root would get its capabilities back from execve(2).
  check(::prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), "give up new privileges");
  if (has_landlock()) restrict_files(files);
  drop_capabilities();
  restrict_calls();
}

}  // namespace forkd::emulated
