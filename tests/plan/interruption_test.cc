#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <catch2/catch.hpp>
#include <csignal>

#include "bench/plan/site.h"

namespace forkd::test {
namespace {

// In a child, since the handlers and what they note last as long as the process.
std::string fate_after(std::initializer_list<int> signals, bool under_nohup = false) {
  const pid_t child = check(::fork(), "fork");
  if (child == 0) {
    std::signal(SIGHUP, under_nohup ? SIG_IGN : SIG_DFL);
    try {
      bench::plan::catch_interruptions();
      for (const int number : signals) std::raise(number);
      bench::plan::throw_if_interrupted();
    } catch (const Error& error) {
      ::_exit(error.code() == ErrorCode::cancelled ? 1 : 2);
    }
    ::_exit(0);
  }
  int status = 0;
  check(::waitpid(child, &status, 0), "wait for a child");
  if (WIFSIGNALED(status)) return "dies";
  return std::array{"carries on", "tidies up", "fails"}.at(WEXITSTATUS(status));
}

TEST_CASE("Only a second Ctrl-C skips the planner's clean-up, and under nohup a hang-up changes nothing") {
  CHECK(fate_after({}) == "carries on");
  for (const int number : {SIGTERM, SIGHUP, SIGPIPE}) CHECK(fate_after({number, number}) == "tidies up");
  CHECK(fate_after({SIGINT}) == "tidies up");
  CHECK(fate_after({SIGINT, SIGINT}) == "dies");
  CHECK(fate_after({SIGHUP}, true) == "carries on");
}

}  // namespace
}  // namespace forkd::test
