#include <fcntl.h>
#include <pty.h>
#include <termios.h>

#include <catch2/catch.hpp>
#include <csignal>

#include "base/error.h"
#include "base/file.h"
#include "base/random.h"
#include "base/units.h"
#include "tests/forkctl/forkctl_process.h"
#include "tests/support/eventually.h"

namespace forkd::test {
namespace {

using proto::Request;

void expect_output(int fd, const std::string& expected) {
  std::string text(expected.size(), '\0');
  read_fully(fd, std::as_writable_bytes(std::span(text)), "forkctl's output");
  REQUIRE(text == expected);
}

// forkctl, with its output on a pipe.
struct PipedForkctl {
  PipedForkctl(const MockDaemon& daemon, const std::vector<std::string>& arguments)
      : child(start_forkctl(daemon.socket_path(), arguments, null.get(), pipe.write_end.get(), null.get())) {
    pipe.write_end.reset();
  }
  Fd null = open_file("/dev/null", O_RDWR);
  Pipe pipe = make_pipe();
  Child child;
};

TEST_CASE("run passes output and status through, in a sandbox that cannot outlive it") {
  MockDaemon daemon;
  const auto result = run_forkctl(daemon, {"run", "base", "--", "echo", "out\x1b", "err"});
  CHECK(result.status == 0);
  CHECK(result.out == "out\x1b");
  CHECK(result.err == "err");
  CHECK(daemon.requests(Request::kCreate).at(0).create().options().remove_on_disconnect());
  CHECK(daemon.requests(Request::kRemove).at(0).remove().id() == MockDaemon::sandbox_id);
  CHECK(run_forkctl(daemon, {"run", "base", "--", "exit", "42"}).status == 42);
  CHECK(run_forkctl(daemon, {"run", "base", "--", "exit", "256"}).status == 255);
  CHECK(run_forkctl(daemon, {"run", "--timeout", "1s", "base", "--", "late"}).status == 124);
}

TEST_CASE("exec's options and the command's words arrive as they were typed") {
  MockDaemon daemon;
  const std::vector<std::string> argv{"program", "-i", "--", "[a,b]", "", "--help", "\xff"};
  std::vector<std::string> line{"exec", "-e", "A=[1,2]",   "-e",   "INHERITED", "-e", "NOT_SET_HERE", "-u", "me:us",
                                "-w",   "/w", "--timeout", "1.5s", "id",        "--"};
  line.insert(line.end(), argv.begin(), argv.end());
  REQUIRE(run_forkctl(daemon, line).status == 0);
  const proto::Command command = daemon.requests(Request::kExec).at(0).exec().command();
  CHECK(std::vector(command.argv().begin(), command.argv().end()) == argv);
  CHECK(std::vector(command.env().begin(), command.env().end()) ==
        std::vector<std::string>{"A=[1,2]", "INHERITED=yes"});
  CHECK(command.user() == "me:us");
  CHECK(command.workdir() == "/w");
  CHECK(command.timeout_ms() == 1500);
  CHECK_FALSE(command.open_stdin());
}

TEST_CASE("input is passed on only with -i") {
  MockDaemon daemon;
  const std::string input = random_bytes(3 * mib);
  CHECK((run_forkctl(daemon, {"exec", "-i", "id", "--", "cat"}, input).out == input));
  CHECK(run_forkctl(daemon, {"exec", "id", "--", "cat"}, input).out.empty());
}

TEST_CASE("a detached command leaves its sandbox running") {
  MockDaemon daemon;
  CHECK(run_forkctl(daemon, {"exec", "-d", "id", "--", "wait"}).out == cat(MockDaemon::command_pid, "\n"));
  CHECK(run_forkctl(daemon, {"run", "-d", "base", "--", "wait"}).out == cat(MockDaemon::sandbox_id, "\n"));
  CHECK_FALSE(daemon.requests(Request::kCreate).at(0).create().options().remove_on_disconnect());
  CHECK(daemon.requests(Request::kRemove).empty());
}

TEST_CASE("run -d removes the sandbox if its command cannot start") {
  MockDaemon daemon;
  CHECK(run_forkctl(daemon, {"run", "-d", "-u", "absent", "base", "--", "true"}).status == 125);
  CHECK(daemon.requests(Request::kRemove).size() == 1);
}

TEST_CASE("run sends its command with the request for the sandbox, and passes input and signals on") {
  MockDaemon daemon;
  const std::string input = random_bytes(mib);
  CHECK((run_forkctl(daemon, {"run", "-i", "base", "--", "cat"}, input).out == input));
  PipedForkctl forkctl(daemon, {"run", "base", "--", "wait"});
  expect_output(forkctl.pipe.read_end.get(), "ready");
  forkctl.child.signal(SIGTERM);
  CHECK(forkctl.child.wait() == 128 + SIGTERM);
  CHECK(daemon.requests(Request::kSignal).size() == 1);
  CHECK(daemon.requests(Request::kExec).empty());
}

TEST_CASE("an interrupt ends a run that waits for its sandbox") {
  MockDaemon daemon([](MockDaemon&, const Request&) { return true; });
  PipedForkctl forkctl(daemon, {"run", "--wait", "1h", "base", "--", "true"});
  REQUIRE(eventually([&] { return !daemon.requests(Request::kCreate).empty(); }));
  forkctl.child.signal(SIGTERM);
  CHECK(forkctl.child.wait() == 128 + SIGTERM);
}

TEST_CASE("signals go to the command") {
  const int number = GENERATE(SIGTERM, SIGHUP, SIGUSR1);
  MockDaemon daemon;
  PipedForkctl forkctl(daemon, {"exec", "id", "--", "wait"});
  expect_output(forkctl.pipe.read_end.get(), "ready");
  forkctl.child.signal(number);
  CHECK(forkctl.child.wait() == 128 + number);
  CHECK(daemon.requests(Request::kSignal).size() == 1);
}

TEST_CASE("repeated interrupts end a command that ignores them") {
  MockDaemon daemon;
  PipedForkctl forkctl(daemon, {"exec", "id", "--", "wait"});
  expect_output(forkctl.pipe.read_end.get(), "ready");
  std::array<std::byte, sizeof "ignored" - 1> answer{};
  int ignored = -1;
  do {
    ++ignored;
    forkctl.child.signal(SIGINT);
  } while (read_fully(forkctl.pipe.read_end.get(), answer, "forkctl's output") > 0);
  CHECK(ignored >= 2);
  CHECK(forkctl.child.wait() == 125);
}

TEST_CASE("a reader that leaves ends an endless command") {
  MockDaemon daemon;
  PipedForkctl forkctl(daemon, {"run", "base", "--", "yes"});
  expect_output(forkctl.pipe.read_end.get(), "yyy");
  forkctl.pipe.read_end.reset();
  CHECK(forkctl.child.wait() == 128 + SIGPIPE);
}

TEST_CASE("-it makes the terminal raw, follows its size, and restores it however forkctl ends") {
  winsize window{.ws_row = 30, .ws_col = 100};
  std::array<int, 2> ends{};
  check(::openpty(ends.data(), &ends[1], nullptr, nullptr, &window), "open a terminal");
  const Fd outer(ends[0]);
  const Fd inner(ends[1]);
  const auto is_raw = [&] {
    termios mode{};
    ::tcgetattr(inner.get(), &mode);
    return (mode.c_lflag & ICANON) == 0;
  };

  MockDaemon daemon;
  Child child =
      start_forkctl(daemon.socket_path(), {"exec", "-it", "id", "--", "wait"}, inner.get(), inner.get(), inner.get());
  expect_output(outer.get(), "ready");
  CHECK(is_raw());
  CHECK(daemon.requests(Request::kExec).at(0).exec().command().terminal().columns() == 100);

  window.ws_col = 120;
  check(::ioctl(outer.get(), TIOCSWINSZ, &window), "resize the terminal");
  child.signal(SIGWINCH);
  expect_output(outer.get(), "30x120");

  // The first ends the command, and the second ends forkctl itself.
  const int number = GENERATE(SIGTERM, SIGALRM);
  child.signal(number);
  CHECK(child.wait() == 128 + number);
  CHECK_FALSE(is_raw());
}

}  // namespace
}  // namespace forkd::test
