#include "pool/process_memory.h"

#include <sys/wait.h>
#include <unistd.h>

#include <catch2/catch.hpp>

#include "base/child.h"

namespace forkd::pool {

TEST_CASE("a process that dies before its memory is opened counts as ended, and not as a lack of rights") {
  // This process stands in for the VMM, whose pidfd does not yet show an end.
  const Fd own = open_pidfd(::getpid());
  const Child dead({"true"}, {});
  siginfo_t ending{};
  REQUIRE(::waitid(P_PID, dead.pid(), &ending, WEXITED | WNOWAIT) == 0);
  const char* ended = "the VM ended while its memory was being read";
  CHECK_THROWS_WITH(ProcessMemory(dead.pid(), ::getpid(), own.get()), ended);
  CHECK_THROWS_WITH(ProcessMemory(dead.pid(), dead.pid(), own.get()).page_uses(uint64_t{1} << 20), ended);
}

}  // namespace forkd::pool
