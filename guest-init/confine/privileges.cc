#include "guest-init/confine/privileges.h"

#include <fcntl.h>
#include <linux/audit.h>
#include <linux/capability.h>
#include <linux/filter.h>
#include <linux/landlock.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>

#include "base/error.h"
#include "base/file.h"

namespace forkd::guest {
namespace {

// These suffice to install packages, change users and run servers. None mounts, makes a device node, opens a file by
// its handle, loads code into the kernel or looks into a process that has more.
constexpr uint32_t retained_capabilities =
    1U << CAP_CHOWN | 1U << CAP_DAC_OVERRIDE | 1U << CAP_FOWNER | 1U << CAP_FSETID | 1U << CAP_KILL | 1U << CAP_SETGID |
    1U << CAP_SETUID | 1U << CAP_SETPCAP | 1U << CAP_NET_BIND_SERVICE | 1U << CAP_NET_RAW | 1U << CAP_IPC_LOCK |
    1U << CAP_SYS_CHROOT | 1U << CAP_AUDIT_WRITE | 1U << CAP_SETFCAP;

// It has the kernel run /sbin/request-key, which a command may have written, with all rights and the agent's mounts.
void refuse_request_key() {
  constexpr uint32_t i386_request_key = 287;
  std::array<sock_filter, 9> program{{
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, arch)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, AUDIT_ARCH_I386, 0, 2),
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, i386_request_key, 3, 4),
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
      BPF_STMT(BPF_ALU | BPF_AND | BPF_K, ~uint32_t{__X32_SYSCALL_BIT}),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_request_key, 0, 1),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | ENOSYS),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  }};
  const sock_fprog filter{static_cast<unsigned short>(program.size()), program.data()};
  check(::syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, &filter), "install a seccomp filter");
}

void drop_capabilities() {
  constexpr unsigned long word_bits = 32;
  for (unsigned long capability = 0; ::prctl(PR_CAPBSET_READ, capability) >= 0; ++capability) {
    if (capability < word_bits && (retained_capabilities >> capability & 1) != 0) continue;
    check(::prctl(PR_CAPBSET_DROP, capability), "drop a capability");
  }
  __user_cap_header_struct header{.version = _LINUX_CAPABILITY_VERSION_3};
  std::array<__user_cap_data_struct, _LINUX_CAPABILITY_U32S_3> sets{};
  sets[0].effective = sets[0].permitted = retained_capabilities;
  check(::syscall(SYS_capset, &header, sets.data()), "drop capabilities");
}

}  // namespace

// It forbids no path. What counts is that a process under any ruleset cannot look into one outside, as root could
// otherwise by taking the user of a service from the snapshot, and following its /proc/PID/root.
Fd make_ruleset() {
  const landlock_ruleset_attr handled{.handled_access_fs = LANDLOCK_ACCESS_FS_REFER};
  Fd ruleset(static_cast<int>(::syscall(SYS_landlock_create_ruleset, &handled, sizeof handled, 0)));
  if (!ruleset) fail(ErrorCode::unsupported, "--writable and --hide need a guest kernel with Landlock, from 5.19 on");
  const Fd root = open_file("/", O_PATH);
  const landlock_path_beneath_attr everywhere{.allowed_access = LANDLOCK_ACCESS_FS_REFER, .parent_fd = root.get()};
  check(::syscall(SYS_landlock_add_rule, ruleset.get(), LANDLOCK_RULE_PATH_BENEATH, &everywhere, 0), "allow renames");
  return ruleset;
}

void give_up_privileges(int ruleset) {
  // With CAP_SYS_ADMIN these two do not need no_new_privs, which would break sudo.
  check(::syscall(SYS_landlock_restrict_self, ruleset, 0), "enter a Landlock domain");
  refuse_request_key();
  drop_capabilities();
}

}  // namespace forkd::guest
