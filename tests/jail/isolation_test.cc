#include <linux/filter.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <catch2/catch.hpp>
#include <csignal>
#include <future>

#include "base/file.h"
#include "base/install_paths.h"
#include "base/locked.h"
#include "base/proc_fields.h"
#include "base/random.h"
#include "proto/wire_limits.h"
#include "tests/jail/fixture.h"

namespace forkd::test {
namespace {

namespace fs = std::filesystem;

constexpr uid_t ordinary_user = 1000;
constexpr uint64_t marked_pages = 256;

fs::path process_folder(const proto::Sandbox& sandbox) {
  return cat("/proc/", sandbox.vmm_pid());
}

void check_unprivileged(const proto::Sandbox& sandbox, uid_t user) {
  for (const auto& thread : fs::directory_iterator(process_folder(sandbox) / "task")) {
    const std::string status = read_file(thread.path() / "status");
    for (const char* set : {"CapInh", "CapPrm", "CapEff", "CapAmb"}) {
      CHECK_THAT(status, Catch::Contains(cat(set, ":\t0000000000000000\n")));
    }
    for (const char* ids : {"Uid", "Gid"}) {
      CHECK_THAT(status, Catch::Contains(cat(ids, ":\t", user, "\t", user, "\t", user, "\t", user, "\n")));
    }
    CHECK_THAT(status, Catch::Contains("Groups:\t \n"));
    CHECK(proc_field(status, "NoNewPrivs") == 1);
    CHECK(proc_field(status, "Seccomp") == 2);  // SECCOMP_MODE_FILTER
  }
  CHECK(line_of(process_folder(sandbox) / "oom_score_adj") == "1000");
  CHECK(read_file(process_folder(sandbox) / "environ") == "");
  for (const auto& descriptor : fs::directory_iterator(process_folder(sandbox) / "fd")) {
    const std::string target = fs::read_symlink(descriptor);
    CAPTURE(target);
    CHECK_FALSE(descriptor.is_directory());
    CHECK_FALSE(target.starts_with("/dev/"));
    CHECK_FALSE(target.ends_with("/log"));
  }
}

void check_cut_off(const proto::Sandbox& sandbox) {
  const fs::path process = process_folder(sandbox);
  CHECK(fs::is_empty(process / "root"));
  const std::string mounts = read_file(process / "mounts");
  CHECK(std::ranges::count(mounts, '\n') == 1);
  CHECK_THAT(mounts, Catch::StartsWith("jail / tmpfs ro,nosuid,nodev,noexec"));
  for (const char* kind : {"ns/mnt", "ns/net", "ns/ipc", "ns/uts"}) {
    CHECK(fs::read_symlink(process / kind) != fs::read_symlink(fs::path("/proc/self") / kind));
  }

  const std::string interfaces = read_file(process / "net/dev");
  CHECK(std::ranges::count(interfaces, ':') == 1);
  CHECK_THAT(interfaces, Catch::Contains(" lo:"));
  // Loopback gets its addresses when it comes up.
  CHECK_THAT(read_file("/proc/self/net/fib_trie"), Catch::Contains("127.0.0.1"));
  CHECK(read_file(process / "net/fib_trie") == "");
  CHECK(read_file(process / "net/if_inet6") == "");
}

// Hands the daemon's folder to the user, and returns a wrapper for start(). `group` is a cgroup to start in.
std::vector<std::string> as_ordinary_user(const ProbeDaemon& daemon, const std::string& group = "/sys/fs/cgroup") {
  // The build folder may be closed to other users.
  const fs::path programs = "/run/jail-test";
  if (fs::create_directory(programs)) {
    for (const char* name : {"forkd", "forkd-vmm"}) fs::copy_file(sibling_program(name), programs / name);
    run_script(cat("chmod -R a+rx ", programs.native(), "; chmod a+rw /dev/kvm"));
  }
  check(::chown(daemon.folder().c_str(), ordinary_user, ordinary_user), "hand over the daemon's folder");
  return {"sh", "-ec",
          cat("echo $$ >", group, "/cgroup.procs; exec setpriv --clear-groups --reuid ", ordinary_user, " --regid ",
              ordinary_user, " ", programs.native(), "/forkd \"$@\"")};
}

// As systemd does for a service with Delegate=yes.
std::string delegate_cgroup() {
  const std::string group = "/sys/fs/cgroup/service-" + random_id();
  run_script(cat("echo +cpu +memory +pids +io >/sys/fs/cgroup/cgroup.subtree_control; mkdir ", group, "; cd ", group,
                 "; chown ", ordinary_user, " . cgroup.procs cgroup.subtree_control cgroup.threads"));
  return group;
}

void check_branches(const ProbeDaemon& daemon, const proto::Sandbox& parent, int seed) {
  daemon.ask(parent, "write", 0, marked_pages, seed);
  const proto::Sandbox child = daemon.connect().branch(parent.id()).at(0);
  CHECK(daemon.ask(child, "checksum", 0, marked_pages) == daemon.ask(parent, "checksum", 0, marked_pages));
}

void check_adopted(const ProbeDaemon& daemon, const proto::Sandbox& sandbox) {
  const proto::Sandbox adopted = daemon.connect().inspect(sandbox.id());
  INFO(daemon.log());
  REQUIRE(adopted.state() == proto::Sandbox::RUNNING);
  CHECK(adopted.vmm_pid() == sandbox.vmm_pid());
  check_branches(daemon, sandbox, 2);
}

TEST_CASE("as root, a VMM has no privileges, files or network") {
  ProbeDaemon daemon;
  daemon.start_with_probe();
  // The state folder is in memory.
  CHECK(daemon.missing_features() == std::set<std::string>{"jail layer disk cap"});
  const proto::Sandbox sandbox = daemon.connect().create("probe");
  check_unprivileged(sandbox, jail_user);
  check_cut_off(sandbox);
  check_branches(daemon, sandbox, 1);

  daemon.stop(SIGKILL);
  daemon.start();
  check_adopted(daemon, sandbox);
}

TEST_CASE("an ordinary user's daemon jails, branches and adopts its VMs, and names what it lacks") {
  const bool delegated = GENERATE(false, true);
  const bool userfaultfd = GENERATE(false, true);
  CAPTURE(delegated, userfaultfd);
  ProbeDaemon daemon;
  // Ubuntu's default, under which a new daemon is no ancestor of the VMs that it has to trace.
  const HostSetting yama("/proc/sys/kernel/yama/ptrace_scope", "1");
  fs::permissions("/dev/userfaultfd", static_cast<fs::perms>(userfaultfd ? 0666 : 0600));
  const std::string group = delegated ? delegate_cgroup() : "/sys/fs/cgroup";
  // So that VMs stay registered with their userfaultfd, if they have one.
  const std::vector<std::string> flags{"--prefetch", "on-demand", "--shells", "1"};
  daemon.start_with_probe(flags, as_ordinary_user(daemon, group));

  std::set<std::string> missing{delegated ? "jail layer disk cap" : "jail layer cgroups"};
  if (!userfaultfd) missing.insert("userfaultfd");
  CHECK(daemon.missing_features() == missing);

  proto::SandboxOptions options;
  options.set_cpu_millis(900);
  if (!delegated) {
    CHECK_THROWS_WITH(daemon.connect().create("probe", options), Catch::Contains("cannot limit a sandbox's CPU"));
    options.clear_cpu_millis();
  }
  const proto::Sandbox first = daemon.connect().create("probe", options);
  check_branches(daemon, first, 1);
  const proto::Sandbox sandbox = daemon.connect().branch(first.id()).at(0);
  check_unprivileged(sandbox, ordinary_user);
  check_cut_off(sandbox);
  const fs::path own_group = cgroup_of(sandbox.vmm_pid());
  if (delegated) {
    CHECK(own_group.parent_path().parent_path() == group);
    CHECK(line_of(own_group / "cpu.max") == "90000 100000");
  }

  // A group that passes controllers on can hold no process, so a service restarts in DelegateSubgroup=daemon.
  daemon.stop(SIGKILL);
  daemon.start(flags, as_ordinary_user(daemon, delegated ? group + "/daemon" : group));
  CHECK(daemon.missing_features() == missing);
  check_adopted(daemon, sandbox);
  CHECK(daemon.stop(SIGTERM) == 0);
  if (delegated) CHECK_FALSE(fs::exists(own_group.parent_path()));
}

TEST_CASE("without user namespaces, VMs run under seccomp alone, and status says so") {
  ProbeDaemon daemon;
  const HostSetting no_namespaces("/proc/sys/user/max_user_namespaces", "0");
  const HostSetting yama("/proc/sys/kernel/yama/ptrace_scope", "1");
  fs::permissions("/dev/userfaultfd", static_cast<fs::perms>(0666));
  daemon.start_with_probe({}, as_ordinary_user(daemon));
  CHECK(daemon.missing_features() == std::set<std::string>{"jail layer user namespace", "jail layer empty network",
                                                           "jail layer empty file system", "jail layer cgroups"});
  const proto::Sandbox sandbox = daemon.connect().create("probe");
  check_unprivileged(sandbox, ordinary_user);
  check_branches(daemon, sandbox, 1);

  // Only owning the VMs' namespace lets a new daemon past Yama.
  daemon.stop(SIGKILL);
  CHECK_THROWS_WITH(daemon.start({}, as_ordinary_user(daemon)), Catch::Contains("the right to trace it"));
  const HostSetting tracing("/proc/sys/kernel/yama/ptrace_scope", "0");
  daemon.start({}, as_ordinary_user(daemon));
  check_adopted(daemon, sandbox);
}

// Shows the daemon a CPU with SMT and a flaw, from files in its folder.
std::vector<std::string> on_leaky_cpu(const ProbeDaemon& daemon) {
  const std::string active = daemon.folder() / "smt", report = daemon.folder() / "mds";
  replace_file(active, "1\n");
  replace_file(report, "Mitigation: Clear CPU buffers; SMT vulnerable\n");
  return {"unshare", "--mount", "sh", "-ec",
          cat("cd /sys/devices/system/cpu; mount --bind ", active, " smt/active; mount --bind ", report,
              R"( vulnerabilities/mds; exec "$0" "$@")")};
}

client::Client connect_as(const ProbeDaemon& daemon, const std::string& tenant) {
  client::Client client = daemon.connect();
  client.authenticate(client.create_key(tenant).secret());
  return client;
}

TEST_CASE("where sibling threads leak and the kernel cannot part them, one sharing group runs at a time") {
  ProbeDaemon daemon;
  const std::string groups =
      "limits.memory_pressure = 100\ntenants.a.sharing_group = 'c'\ntenants.b.sharing_group = 'c'\n";
  daemon.start_with_probe(daemon.configured(groups), on_leaky_cpu(daemon));
  CHECK(daemon.missing_features().contains("jail layer own cores"));
  client::Client first = connect_as(daemon, "a"), friendly = connect_as(daemon, "b"), other = connect_as(daemon, "x");
  const std::string id = first.create("probe").id();
  friendly.remove(friendly.create("probe").id());
  CHECK_THROWS_WITH(other.create("probe"), Catch::Contains("(mds)") && Catch::Contains("jail.share_cores"));

  first.pause(id);
  other.create("probe");
  CHECK_THROWS_WITH(first.resume(id), Catch::Contains("one sharing group"));
  write_file(daemon.folder() / "smt", "0");
  REQUIRE(eventually([&] { return !daemon.missing_features().contains("jail layer own cores"); }));
  first.resume(id);

  daemon.stop(SIGTERM);
  daemon.start(daemon.configured(groups + "jail.share_cores = true"), on_leaky_cpu(daemon));
  CHECK(daemon.missing_features().contains("jail layer own cores"));
  for (const char* tenant : {"a", "x"}) CHECK_NOTHROW(connect_as(daemon, tenant).create("probe"));
}

// Debian's kernels have no core scheduling. This answers PR_SCHED_CORE with success in their place, for the programs
// that `start` runs, and notes who asks for a cookie of its own.
class StandInCoreScheduler {
 public:
  explicit StandInCoreScheduler(const std::function<void()>& start) {
    // A filter stays with its thread.
    std::async(std::launch::async, [&] {
      listen();
      start();
    }).get();
  }

  bool gave_cookie(uint32_t pid) { return owners_.lock()->contains(pid); }

 private:
  void listen() {
    std::array<sock_filter, 6> program{{BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                                        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_prctl, 0, 3),
                                        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, args)),
                                        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, PR_SCHED_CORE, 0, 1),
                                        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_USER_NOTIF),
                                        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)}};
    const sock_fprog filter{program.size(), program.data()};
    listener_ = Fd(static_cast<int>(
        check(::syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_NEW_LISTENER, &filter),
              "install a filter")));
    server_ = std::jthread([this](const std::stop_token& stop) {
      for (pollfd asked{listener_.get(), POLLIN}; !stop.stop_requested();) {
        seccomp_notif call{};
        if (::poll(&asked, 1, 100) <= 0 || ::ioctl(listener_.get(), SECCOMP_IOCTL_NOTIF_RECV, &call) != 0) continue;
        const auto& arguments = call.data.args;
        if (arguments[1] == PR_SCHED_CORE_CREATE && arguments[3] == PR_SCHED_CORE_SCOPE_THREAD_GROUP) {
          owners_.lock()->insert(call.pid);
        }
        seccomp_notif_resp success{.id = call.id};
        ::ioctl(listener_.get(), SECCOMP_IOCTL_NOTIF_SEND, &success);
      }
    });
  }

  Fd listener_;
  Locked<std::set<uint32_t>> owners_;
  std::jthread server_;
};

TEST_CASE("with core scheduling, each VMM asks for a cookie of its own, and all groups run") {
  ProbeDaemon daemon;
  StandInCoreScheduler kernel(
      [&] { daemon.start_with_probe(daemon.configured("limits.memory_pressure = 100"), on_leaky_cpu(daemon)); });
  CHECK_FALSE(daemon.missing_features().contains("jail layer own cores"));
  for (const char* tenant : {"a", "b"}) {
    const std::string id = connect_as(daemon, tenant).create("probe").id();
    CHECK(kernel.gave_cookie(daemon.connect().inspect(id).vmm_pid()));
  }
  daemon.stop(SIGTERM);
}

}  // namespace
}  // namespace forkd::test
