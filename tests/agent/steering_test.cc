#include <catch2/catch.hpp>
#include <csignal>
#include <filesystem>

#include "base/file.h"
#include "base/random.h"
#include "guest-init/exec/account.h"
#include "tests/agent/agent_process.h"

namespace forkd::test {
namespace {

struct Steered : AgentProcess {
  Call& start_detachable(std::string_view text) {
    proto::Command command = script(text);
    command.set_detachable(true);
    command.set_open_stdin(true);
    command.set_tag("job");
    Call& call = host.start(command);
    host.wait_until([&] { return call.pid.has_value(); });
    return call;
  }
  Call& steer(const Call& command, const std::string& input, bool end = false) {
    proto::HostMessage message;
    message.mutable_steer()->set_pid(command.pid.value());
    message.mutable_steer()->set_input(input);
    message.mutable_steer()->set_end_input(end);
    return host.open(message);
  }
  Call& share(const Call& command) {
    proto::HostMessage message;
    message.mutable_attach()->set_pid(command.pid.value());
    message.mutable_attach()->set_share(true);
    Call& call = host.open(message);
    host.wait_until([&] { return call.pid.has_value(); });
    return call;
  }
  Call& poll(bool stop = false) {
    proto::HostMessage message;
    message.mutable_files()->mutable_poll_watch()->set_name("kept");
    message.mutable_files()->mutable_poll_watch()->set_stop(stop);
    return host.finish(host.open(message));
  }
  Call& keep_watch() {
    proto::HostMessage message;
    message.mutable_files()->set_user(script("").user());
    message.mutable_files()->set_path(folder / "watched");
    message.mutable_files()->mutable_watch()->set_keep_as("kept");
    return host.finish(host.open(message));
  }
};

TEST_CASE_METHOD(Steered, "A detachable command is listed, takes input from other calls and outlives its own") {
  const Call& first = start_detachable("exec cat");
  const proto::DetachedCommand listed = host.list_commands().commands(0);
  CHECK(listed.tag() == "job");
  CHECK(listed.argv(2) == "exec cat");
  CHECK(host.finish(steer(first, "one")).done);
  host.wait_for_output(first, "one");

  Call& second = share(first);
  host.cancel(first);
  steer(first, "two", true);
  CHECK(host.finish(second).output == "two");
  CHECK(second.exit.value().status() == 0);
  CHECK(host.list_commands().commands().empty());
  CHECK(host.finish(steer(first, "late")).error.value().code() == proto::Error::NOT_FOUND);
}

TEST_CASE_METHOD(Steered, "Clients that share a command all get all of its output, at the pace of the slowest") {
  Call& first = start_detachable("read line; head -c 3000000 /dev/urandom");
  Call& slow = share(first);
  Call& leaving = share(first);
  slow.stalled = leaving.stalled = true;
  steer(first, "\n");
  host.wait_until([&] { return first.output.size() == stream_window_bytes; });
  CHECK(host.list_commands().commands(0).attached());
  CHECK(first.output.size() == stream_window_bytes);
  host.resume(slow);
  host.cancel(leaving);
  CHECK(host.finish(first).output.size() == 3000000);
  CHECK((host.finish(slow).output == first.output));
}

TEST_CASE_METHOD(Steered, "Steered input waits for its command, and keeps its order") {
  Call& command = start_detachable("while [ ! -e go ]; do sleep 0.01; done; exec cat");
  std::string sent;
  const Call* last = nullptr;
  for (int count = 0; count < 10; ++count) {
    const std::string piece = random_bytes(max_data_bytes);
    sent += piece;
    last = &steer(command, piece, count == 9);
  }
  host.list_commands();
  CHECK_FALSE(last->ended);

  SECTION("until it reads") {
    replace_file(folder / "go", "");
    CHECK((host.finish(command).output == sent));
    CHECK(last->done);
  }
  SECTION("or until it ends") {
    ::kill(static_cast<pid_t>(command.pid.value()), SIGKILL);
    host.wait_until([&] { return last->ended; });
    CHECK(last->error.value().code() == proto::Error::CONFLICT);
  }
}

TEST_CASE_METHOD(Steered, "A kept watch gives each change once, until it is stopped") {
  std::filesystem::create_directory(folder / "watched");
  REQUIRE(keep_watch().done);
  CHECK(keep_watch().error.value().code() == proto::Error::CONFLICT);
  CHECK(poll().changes.empty());

  std::filesystem::create_directory(folder / "watched/new");
  std::filesystem::remove_all(folder / "watched");
  std::vector<proto::FileChange::Kind> kinds;
  REQUIRE(eventually([&] {
    for (const proto::FileChange& change : poll().changes) kinds.push_back(change.kind());
    return kinds.size() >= 2;
  }));
  CHECK(kinds == std::vector{proto::FileChange::CREATED, proto::FileChange::REMOVED});
  CHECK(poll().done);
  CHECK(poll(true).done);
  CHECK(poll().error.value().code() == proto::Error::NOT_FOUND);
}

TEST_CASE("The preferred user counts only if none is named and the guest has it") {
  const std::string passwd = "user:x:1000:1000::/home/user:/bin/sh\n";
  CHECK(guest::choose_user("", "user", passwd) == "user");
  CHECK(guest::choose_user("root", "user", passwd) == "root");
  CHECK(guest::choose_user("", "user", "").empty());
  CHECK(guest::choose_user("", "", passwd).empty());
}

}  // namespace
}  // namespace forkd::test
