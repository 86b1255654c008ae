#include <fcntl.h>

#include <catch2/catch.hpp>
#include <csignal>

#include "base/file.h"
#include "tests/forkctl/forkctl_process.h"

namespace forkd::test {
namespace {

// Command 1 ends with status 3 when it is attached to, and command 2 runs on.
bool two_commands(MockDaemon& daemon, const proto::Request& request) {
  proto::Reply reply;
  if (request.has_list_commands()) {
    proto::DetachedCommand& command = *reply.mutable_commands()->add_commands();
    command.set_pid(request.list_commands().after_pid() + 1);
    command.set_command_line("serve \x1b\xff");
    if (command.pid() == 1) command.mutable_exit()->set_status(3);
    reply.mutable_commands()->set_more(command.pid() == 1);
    daemon.send(request.id(), reply);
  } else if (request.has_attach()) {
    reply.mutable_data()->set_channel(proto::Data::STDOUT);
    reply.mutable_data()->set_bytes("kept");
    daemon.send(request.id(), reply, false);
    reply.mutable_exit()->set_status(3);
    if (request.attach().pid() == 1) daemon.send(request.id(), reply);
  }
  return request.has_list_commands() || request.has_attach();
}

TEST_CASE("ps joins the parts of the list, and a guest's text stays text") {
  const MockDaemon daemon(two_commands);
  const std::string text = run_forkctl(daemon, {"ps", "id"}).out;
  CHECK_THAT(text, Catch::Contains("exited   3") && Catch::Contains("running") && Catch::Contains("serve \\x1b\\xff"));
  CHECK_THAT(run_forkctl(daemon, {"ps", "--json", "id"}).out, Catch::Contains(R"({"pid":2,"state":"running")"));
}

TEST_CASE("exec -di keeps the command's input open, and sends none") {
  MockDaemon daemon;
  CHECK(run_forkctl(daemon, {"exec", "-di", "id", "--", "cat"}, "unread").status == 0);
  CHECK(daemon.requests(proto::Request::kExec).at(0).exec().command().open_stdin());
  CHECK(daemon.requests(proto::Request::kData).empty());
}

TEST_CASE("kill takes a signal by name or number") {
  MockDaemon daemon;
  CHECK(run_forkctl(daemon, {"kill", "id", "5"}).status == 0);
  for (const char* name : {"9", "KILL", "sigkill"}) {
    CHECK(run_forkctl(daemon, {"kill", "-s", name, "id", "5"}).status == 0);
    CHECK(daemon.requests(proto::Request::kKill).back().kill().signal() == SIGKILL);
  }
  CHECK(daemon.requests(proto::Request::kKill).front().kill().signal() == SIGTERM);
  CHECK(run_forkctl(daemon, {"kill", "-s", "NONE", "id", "5"}).status == 125);
}

TEST_CASE("attach passes output and status through, and an interrupt does not reach the command") {
  MockDaemon daemon(two_commands);
  const auto result = run_forkctl(daemon, {"attach", "id", "1"});
  CHECK(result.out == "kept");
  CHECK(result.status == 3);

  const Fd null = open_file("/dev/null", O_RDWR);
  Pipe pipe = make_pipe();
  Child child =
      start_forkctl(daemon.socket_path(), {"attach", "id", "2"}, null.get(), pipe.write_end.get(), null.get());
  pipe.write_end.reset();
  std::array<std::byte, 4> kept{};
  REQUIRE(read_fully(pipe.read_end.get(), kept, "forkctl's output") == kept.size());
  child.signal(SIGINT);
  CHECK(child.wait() == 128 + SIGINT);
  CHECK(daemon.requests(proto::Request::kSignal).empty());
}

}  // namespace
}  // namespace forkd::test
