#include <unistd.h>

#include <catch2/catch.hpp>
#include <csignal>
#include <filesystem>

#include "base/file.h"
#include "base/random.h"
#include "base/text.h"
#include "tests/agent/agent_process.h"
#include "tests/support/sanitizers.h"
#include "tests/support/skip.h"

namespace forkd::test {
namespace {

struct Commands : AgentProcess {
  Call& run(std::string_view text) { return host.run(script(text)); }

  proto::Command program(const std::string& name) const {
    proto::Command command = script("");
    command.clear_argv();
    command.add_argv(name);
    return command;
  }
  proto::Command with_stdin(std::string_view text) const {
    proto::Command command = script(text);
    command.set_open_stdin(true);
    return command;
  }
  proto::Command on_terminal(std::string_view text) const {
    proto::Command command = with_stdin(text);
    command.mutable_terminal()->set_rows(24);
    command.mutable_terminal()->set_columns(80);
    return command;
  }
  bool appears(std::string_view name) const {
    return eventually([&] { return std::filesystem::exists(folder / name); });
  }
  void signal(const Call& call, uint32_t number) {
    proto::HostMessage message;
    message.mutable_signal()->set_number(number);
    host.send(call, message);
  }
};

std::string numbers_up_to(int last, std::string_view line_end = "\n") {
  std::string text;
  for (int number = 1; number <= last; ++number) text += cat(number, line_end);
  return text;
}

bool is_reaped_soon(const std::string& pid) {
  return eventually([&] { return !process_exists(std::stoi(pid)); });
}

}  // namespace

TEST_CASE_METHOD(Commands, "A command's streams stay apart, and its status and PID come back") {
  const Call& call = run("echo $$; echo bad >&2; exit 3");
  CHECK(call.output == cat(call.pid.value(), "\n"));
  CHECK(call.errors == "bad\n");
  CHECK(call.exit.value().status() == 3);
  CHECK(call.exit.value().signal() == 0);
}

TEST_CASE_METHOD(Commands, "The environment holds the defaults, the last value of each key, and nothing else") {
  proto::Command command = program("env");
  for (const char* entry : {"A=1", "HOME=/x", "A=2=3", "EMPTY="}) command.add_env(entry);
  CHECK(host.run(command).output == cat("A=2=3\nEMPTY=\nHOME=/x\nHOSTNAME=", read_file("/proc/sys/kernel/hostname"),
                                        "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin\n"));
}

TEST_CASE_METHOD(Commands, "A command starts with its own session, three descriptors and default signals") {
  const Call& session = run("cut -d' ' -f5,6 /proc/$$/stat");
  CHECK(session.output == cat(session.pid.value(), " ", session.pid.value(), "\n"));
  CHECK(run("ls /proc/$$/fd; readlink /proc/$$/fd/0").output == "0\n1\n2\n/dev/null\n");

  proto::Command command = program("cat");
  command.add_argv("/proc/self/status");
  CHECK_THAT(host.run(command).output, Catch::Contains("SigBlk:\t0000000000000000\nSigIgn:\t0000000000000000\n"));
}

TEST_CASE_METHOD(Commands, "A command runs as its user, who can reopen its streams but not enter root's folder") {
  proto::Command command = shell("echo $(id -u) $(id -G) $PWD >/dev/stdout");
  command.set_user("54321:54322");
  if (::geteuid() != 0) {
    report_skip("only root can change user. Checking only that the command does not run as another.");
    CHECK(host.run(command).error);
    return;
  }
  CHECK(host.run(command).output == "54321 54322 /\n");
  command.set_workdir(folder.path());
  CHECK(host.run(command).error.value().code() == proto::Error::PERMISSION_DENIED);
}

TEST_CASE_METHOD(Commands, "A bad request is an error that names the cause, and runs nothing") {
  const auto refused = [&](const std::string& cause, const auto& spoil) {
    proto::Command command = script("touch ran");
    spoil(command);
    const Call& call = host.run(command);
    CHECK(call.error.value().code() == proto::Error::INVALID_ARGUMENT);
    CHECK_THAT(call.error.value().message(), Catch::Contains(cause));
    CHECK_FALSE(call.pid);
  };
  refused("user 'no-such'", [](auto& command) { command.set_user("no-such"); });
  refused("group 'no-such'", [](auto& command) { command.set_user("0:no-such"); });
  refused("/missing", [](auto& command) { command.set_workdir("/missing"); });
  refused("absolute", [](auto& command) { command.set_workdir("tmp"); });
  refused("KEY=VALUE", [](auto& command) { command.add_env("NAME"); });
  refused("NUL", [](auto& command) { command.add_argv(std::string("a\0b", 3)); });
  refused("empty", [](auto& command) { command.clear_argv(); });
  CHECK(run("ls").output == "journal\n");
}

TEST_CASE_METHOD(Commands, "A program that cannot start ends as in a shell") {
  run("echo text >plain; echo junk >junk; echo '#!/missing' >orphan; chmod +x junk orphan");
  const auto [name, status, reason] = GENERATE(table<std::string, uint32_t, std::string>({
      {"no-such-program", 127, "command not found"},
      {"./missing", 127, "No such file or directory"},
      {"./orphan", 127, "its interpreter or dynamic loader is missing"},
      {"./plain", 126, "Permission denied"},
      {"./junk", 126, "Exec format error"},
      {"/", 126, "Permission denied"},
  }));
  proto::Command command = program(name);
  command.set_detach(GENERATE(false, true));
  const Call& call = host.run(command);
  CHECK_FALSE(call.pid);
  CHECK(call.exit.value().status() == status);
  CHECK(call.errors == cat("forkd: ", name, ": ", reason, "\n"));
}

TEST_CASE_METHOD(Commands, "A program is found in the command's PATH, past a file that cannot run") {
  run("mkdir a b; touch a/tool; printf '#!/bin/sh\\necho found' >b/tool; chmod +x b/tool");
  proto::Command command = program("tool");
  command.add_env(cat("PATH=/missing:", folder / "a", ":", folder / "b"));
  CHECK(host.run(command).output == "found\n");
}

TEST_CASE_METHOD(Commands, "Many windows of binary data pass through unchanged") {
  const std::string bytes = random_bytes(8 * mib + 1);
  Call& call = host.start(with_stdin("cat"));
  host.send_input(call, bytes, true);
  CHECK((host.finish(call).output == bytes));
}

TEST_CASE_METHOD(Commands, "Input that a command has closed is still paid for") {
  Call& call = host.start(with_stdin("exec <&-; sleep 300"));
  host.send_input(call, std::string(4 * stream_window_bytes, 'x'), true);
  host.wait_until([&] { return call.input_window == stream_window_bytes; });
  CHECK_FALSE(call.ended);
}

TEST_CASE_METHOD(Commands, "Input beyond the window ends that command alone") {
  Call& call = host.start(with_stdin("echo $$; sleep 300"));
  host.wait_for_output(call, "\n");
  proto::HostMessage message;
  message.mutable_data()->set_bytes(std::string(max_data_bytes, 'x'));
  call.input_window = 0;
  for (int count = 0; count < 40; ++count) host.send(call, message);
  CHECK(host.finish(call).error.value().code() == proto::Error::INVALID_ARGUMENT);
  CHECK(is_reaped_soon(call.output));
  CHECK(run("echo alive").output == "alive\n");
}

TEST_CASE_METHOD(Commands, "A background child neither delays the end nor cuts output short") {
  CHECK((run("sleep 300 & seq 100000").output == numbers_up_to(100000)));
}

TEST_CASE_METHOD(Commands, "A background child that floods the stream does not delay the end") {
  CHECK(run("yes >&2 & echo done").output == "done\n");
}

TEST_CASE_METHOD(Commands, "A background child can write after the command has ended") {
  CHECK(run("mkfifo go; (read x <go; seq 500000 && seq 500000 >&2 && touch survived) &").exit);
  run("echo >go");
  CHECK(appears("survived"));
}

TEST_CASE_METHOD(Commands, "Output that waits for credit when the command ends arrives whole") {
  const size_t size = stream_window_bytes + page_bytes;
  Call& call = host.start(script(cat("sleep 300 & head -c ", size, " /dev/zero")));
  call.stalled = true;
  host.wait_until([&] { return call.output.size() == stream_window_bytes; });
  REQUIRE(is_reaped_soon(cat(call.pid.value())));
  // Outlasts the time that the agent gives to stragglers.
  run("sleep 0.3");
  CHECK_FALSE(call.ended);
  host.resume(call);
  CHECK(host.finish(call).output.size() == size);
}

TEST_CASE_METHOD(Commands, "A stalled reader holds up its own command only, and 1 GiB takes no memory") {
  run("true");
  const uint64_t baseline = peak_memory_bytes();
  Call& call = host.start(script("head -c 512M /dev/zero >&2 & head -c 512M /dev/zero; wait"));
  call.stalled = true;
  host.wait_until([&] { return call.unpaid_bytes == stream_window_bytes; });
  CHECK(run("echo other").output == "other\n");
  CHECK(call.output.size() + call.errors.size() == stream_window_bytes);

  host.resume(call);
  uint64_t total = 0;
  host.wait_until([&] {
    total += std::exchange(call.output, {}).size() + std::exchange(call.errors, {}).size();
    return call.ended;
  });
  CHECK(total == gib);
  if (memory_can_be_judged()) CHECK(peak_memory_bytes() < baseline + 2 * mib);
}

TEST_CASE_METHOD(Commands, "A signal reaches the command, and a fatal one shows in its status") {
  Call& trapping = host.start(script("trap 'exit 7' USR1; echo ready; while :; do sleep 0.01; done"));
  host.wait_for_output(trapping, "ready");
  signal(trapping, SIGUSR1);
  CHECK(host.finish(trapping).exit.value().status() == 7);

  // This one is sent before the command is known to have started.
  Call& dying = host.start(script("exec sleep 300"));
  signal(dying, SIGTERM);
  CHECK(host.finish(dying).exit.value().status() == 128 + SIGTERM);
  CHECK(dying.exit.value().signal() == SIGTERM);
  CHECK_FALSE(dying.exit.value().timed_out());

  Call& confused = host.start(script("sleep 300"));
  signal(confused, 1000);
  CHECK(host.finish(confused).error.value().code() == proto::Error::INVALID_ARGUMENT);
}

TEST_CASE_METHOD(Commands, "A timeout kills the whole process group") {
  proto::Command command = script("trap '' TERM; sleep 300 & wait");
  command.set_timeout_ms(300);
  const Call& call = host.run(command);
  CHECK(call.exit.value().timed_out());
  CHECK(call.exit.value().signal() == SIGKILL);
  CHECK(eventually([&] { return !process_exists(-static_cast<pid_t>(call.pid.value())); }));
}

TEST_CASE_METHOD(Commands, "The longest timeout does not wrap around") {
  proto::Command command = script("sleep 0.05");
  command.set_timeout_ms(UINT64_MAX);
  CHECK(host.run(command).exit.value().status() == 0);
}

TEST_CASE_METHOD(Commands, "Cancel kills the whole process group, and gets no answer") {
  const Call& call = host.start(script("sleep 300 & echo $!; wait"));
  host.wait_for_output(call, "\n");
  host.cancel(call);
  CHECK(is_reaped_soon(call.output));
  run("true");
  CHECK_FALSE(call.ended);
}

TEST_CASE_METHOD(Commands, "A detached command writes freely, in bounded memory") {
  run("true");
  const uint64_t baseline = peak_memory_bytes();
  proto::Command command = script("head -c 64M /dev/zero && seq 100000 >&2 && touch finished");
  command.set_detach(true);
  const Call& call = host.run(command);
  CHECK(call.pid);
  CHECK_FALSE(call.exit);
  CHECK(appears("finished"));
  CHECK(peak_memory_bytes() < baseline + 2 * mib);
}

TEST_CASE_METHOD(Commands, "A terminal has the size asked for, follows a resize, and carries all output") {
  Call& call = host.start(on_terminal("stty -echo; stty size </dev/tty; read x; stty size; echo $TERM $x >&2"));
  host.wait_for_output(call, "\n");
  proto::HostMessage message;
  message.mutable_resize()->set_rows(50);
  message.mutable_resize()->set_columns(132);
  host.send(call, message);
  host.send_input(call, "typed\n", false);
  CHECK(host.finish(call).output == "24 80\r\n50 132\r\nxterm typed\r\n");
  CHECK(call.errors.empty());
}

TEST_CASE_METHOD(Commands, "Ctrl-C on a terminal interrupts the command") {
  Call& call = host.start(on_terminal("exec sleep 300"));
  host.wait_until([&] { return call.pid.has_value(); });
  host.send_input(call, "\x03", false);
  CHECK(host.finish(call).exit.value().signal() == SIGINT);
}

TEST_CASE_METHOD(Commands, "The end of input reaches a reader on a terminal, even in mid-line") {
  Call& call = host.start(on_terminal("cat >typed"));
  host.send_input(call, "one\ntwo", true);
  CHECK(host.finish(call).exit.value().status() == 0);
  CHECK(read_file(folder / "typed") == "one\ntwo");
}

TEST_CASE_METHOD(Commands, "A terminal's output arrives whole, whoever else holds the terminal") {
  const std::string prefix = GENERATE("", "trap '' HUP; sleep 300 &", "exec <&- >&- 2>&-; sleep 0.1; exec >/dev/tty;");
  CHECK((host.run(on_terminal(prefix + "seq 100000")).output == numbers_up_to(100000, "\r\n")));
}

TEST_CASE_METHOD(Commands, "A hundred commands run at once, and leave no descriptor behind") {
  const size_t baseline = open_descriptors();
  std::vector<Call*> calls(100);
  for (Call*& call : calls) call = &host.start(with_stdin("cat"));
  host.wait_until([&] { return std::ranges::all_of(calls, [](const Call* call) { return call->pid.has_value(); }); });
  for (Call* call : calls) host.send_input(*call, cat(call->stream), true);
  for (Call* call : calls) CHECK(host.finish(*call).output == cat(call->stream));
  host.run(program("no-such-program"));
  host.run(on_terminal("true"));
  CHECK(eventually([&] { return open_descriptors() == baseline; }));
}

TEST_CASE_METHOD(Commands, "Orphans are reaped, also when many end together") {
  const Call& call = run("for i in $(seq 200); do sleep 300 & done");
  const pid_t group = -static_cast<pid_t>(call.pid.value());
  REQUIRE(::kill(group, SIGKILL) == 0);
  CHECK(eventually([&] { return !process_exists(group); }));
}

}  // namespace forkd::test
