#include <catch2/catch.hpp>
#include <csignal>
#include <filesystem>

#include "base/text.h"
#include "guest-init/exec/detached_commands.h"
#include "tests/agent/agent_process.h"

namespace forkd::test {
namespace {

struct Detached : AgentProcess {
  uint32_t detach(std::string_view text, bool open_stdin = false) {
    proto::Command command = script(text);
    command.set_detach(true);
    command.set_open_stdin(open_stdin);
    return host.run(command).pid.value();
  }
  Call& attach(uint32_t pid, bool open_stdin = false) {
    proto::HostMessage message;
    message.mutable_attach()->set_pid(pid);
    message.mutable_attach()->set_open_stdin(open_stdin);
    return host.open(message);
  }
  Call& kill(uint32_t pid, uint32_t signal) {
    proto::HostMessage message;
    message.mutable_kill()->set_pid(pid);
    message.mutable_kill()->set_signal(signal);
    return host.finish(host.open(message));
  }
  void await_end(uint32_t pid) {
    REQUIRE(eventually([&] { return !process_exists(static_cast<pid_t>(pid)); }));
  }
};

TEST_CASE_METHOD(Detached, "A detached command is listed, attached to and signalled") {
  const uint32_t pid = detach("echo out; echo err >&2; exec sleep 300");
  host.start(script("exec sleep 300"));
  REQUIRE(host.list_commands().commands_size() == 1);
  CHECK(host.list_commands().commands(0).pid() == pid);
  CHECK_THAT(host.list_commands().commands(0).command_line(), Catch::StartsWith("sh -c echo out"));

  CHECK(host.finish(attach(pid, true)).error.value().code() == proto::Error::CONFLICT);
  Call& call = attach(pid);
  host.wait_until([&] { return call.output == "out\n" && call.errors == "err\n"; });
  CHECK(host.list_commands().commands(0).attached());
  CHECK(host.finish(attach(pid)).error.value().code() == proto::Error::CONFLICT);
  CHECK(kill(pid, 1000).error.value().code() == proto::Error::INVALID_ARGUMENT);
  CHECK(kill(pid, SIGTERM).done);
  CHECK(host.finish(call).exit.value().status() == 128 + SIGTERM);
  CHECK(host.list_commands().commands().empty());
  CHECK(kill(pid, SIGTERM).error.value().code() == proto::Error::NOT_FOUND);
}

TEST_CASE_METHOD(Detached, "The end of a detached command is announced once, and that of any other is not") {
  host.run(script("exit 2"));
  const uint32_t pid = detach("exit 3");
  host.wait_until([&] { return !host.announced_ends.empty(); });
  CHECK(host.finish(attach(pid)).exit.value().status() == 3);
  REQUIRE(host.announced_ends.size() == 1);
  CHECK(host.announced_ends[0].pid() == pid);
  CHECK(host.announced_ends[0].exit().status() == 3);
}

TEST_CASE_METHOD(Detached, "A cancelled attachment leaves the command running, with its input open") {
  const uint32_t pid = detach("cat", true);
  Call& first = attach(pid, true);
  host.send_input(first, "one", false);
  host.wait_for_output(first, "one");
  host.cancel(first);

  Call& second = attach(pid, true);
  host.send_input(second, "two", true);
  CHECK(host.finish(second).output == "two");
  CHECK(second.exit.value().status() == 0);
}

TEST_CASE_METHOD(Detached, "A command that ended unseen keeps its status and the end of its output") {
  const uint32_t pid = detach("seq 100000; exit 7");
  await_end(pid);
  CHECK(host.list_commands().commands(0).exit().status() == 7);
  CHECK(kill(pid, SIGKILL).error.value().code() == proto::Error::CONFLICT);
  const Call& call = host.finish(attach(pid));
  CHECK(call.output.size() >= 64 * kib);
  CHECK(call.output.ends_with("99999\n100000\n"));
  CHECK(call.exit.value().status() == 7);
  CHECK(host.list_commands().commands().empty());
}

TEST_CASE_METHOD(Detached, "Only the latest ended commands are kept, and a long list comes in parts") {
  constexpr int kept = guest::DetachedCommands::max_ended, running = 50;
  const uint32_t oldest = detach("true");
  await_end(oldest);
  for (int count = 0; count < kept; ++count) await_end(detach("true"));
  CHECK(host.list_commands().commands_size() == kept);
  CHECK(host.finish(attach(oldest)).error.value().code() == proto::Error::NOT_FOUND);

  for (int count = 0; count < running; ++count) detach("exec sleep 300");
  const proto::CommandList first = host.list_commands();
  REQUIRE(first.more());
  const proto::CommandList rest = host.list_commands(first.commands().rbegin()->pid());
  CHECK_FALSE(rest.more());
  CHECK(first.commands_size() + rest.commands_size() == kept + running);
}

TEST_CASE_METHOD(Detached, "A command that a renewal cut off can be attached to, and owes no credit for old input") {
  proto::Command command = script("while ! test -e go; do sleep 0.01; done; wc -c");
  command.set_open_stdin(true);
  Call& cut_off = host.start(command);
  host.wait_until([&] { return cut_off.pid.has_value(); });
  host.send_input(cut_off, std::string(200'000, 'x'), false);
  proto::HostMessage renew;
  renew.mutable_renew()->set_entropy(std::string(min_renew_entropy_bytes, 'e'));
  renew.mutable_renew()->set_unix_time_ns(1);
  renew.mutable_renew()->set_keep_identity(true);
  REQUIRE(host.finish(host.open(renew)).done);

  CHECK(host.list_commands().commands(0).open_stdin());
  Call& call = attach(*cut_off.pid, true);
  host.send_input(call, "y", true);
  host.run(script("touch go"));
  CHECK(host.finish(call).output == "200001\n");
}

}  // namespace
}  // namespace forkd::test
