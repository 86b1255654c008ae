// What the emulated host must offer. These cases are hidden: host_test.cc runs them there.

#include <fcntl.h>
#include <liburing.h>
#include <sys/resource.h>

#include <catch2/catch.hpp>

#include "base/child.h"
#include "base/file.h"
#include "emulated-host/kvm_check.h"

namespace forkd::emulated {
namespace {

TEST_CASE("the emulated host's KVM can run Linux", "[.inside]") {
  const KvmVerdict verdict = check_kvm();
  INFO(verdict.reason);
  CHECK(verdict.runs_linux);
}

TEST_CASE("the emulated host has the kernel features that the daemon uses", "[.inside]") {
  CHECK(open_file("/dev/userfaultfd", O_RDWR));
  CHECK(open_unnamed_file("/tmp"));
  CHECK(open_unnamed_file("/dev/shm"));
  CHECK_THAT(read_file("/sys/fs/cgroup/cgroup.controllers"), Catch::Contains("memory"));
  CHECK(read_file("/sys/class/net/lo/flags") == "0x9\n");  // IFF_LOOPBACK | IFF_UP

  io_uring ring{};
  REQUIRE(::io_uring_queue_init(8, &ring, 0) == 0);
  ::io_uring_queue_exit(&ring);

  rlimit descriptors{};
  REQUIRE(::getrlimit(RLIMIT_NOFILE, &descriptors) == 0);
  CHECK(descriptors.rlim_cur >= 100'000);
}

TEST_CASE("a process on the emulated host can enter namespaces and pivot its root", "[.inside]") {
  Child jailed({"unshare", "--map-root-user", "--mount", "--net", "--pid", "--fork", "sh", "-ec",
                "mount -t tmpfs jail /run; cd /run; /sbin/pivot_root . ."},
               {});
  CHECK(jailed.wait() == 0);
}

}  // namespace
}  // namespace forkd::emulated
