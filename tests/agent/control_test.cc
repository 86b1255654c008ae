#include <fcntl.h>

#include <catch2/catch.hpp>
#include <filesystem>

#include "base/file.h"
#include "base/packet_socket.h"
#include "base/text.h"
#include "tests/agent/agent_process.h"

namespace forkd::test {
namespace {

constexpr std::string_view entropy = "0123456789abcdef0123456789abcdef";

proto::HostMessage renew_request() {
  proto::HostMessage message;
  message.mutable_renew()->set_entropy(std::string(entropy));
  message.mutable_renew()->set_unix_time_ns(42);
  message.mutable_renew()->set_hostname("clone");
  return message;
}

proto::HostMessage freeze_request(bool sync = false) {
  proto::HostMessage message;
  message.mutable_freeze()->set_sync(sync);
  return message;
}

proto::HostMessage thaw_request() {
  proto::HostMessage message;
  message.mutable_thaw()->set_unix_time_ns(43);
  return message;
}

struct Control : AgentProcess {
  using AgentProcess::AgentProcess;

  const Call& ask(const proto::HostMessage& request) { return host.finish(host.open(request)); }
  void make_freezes_stick() const { open_file(folder / "stuck", O_WRONLY | O_CREAT); }
};

}  // namespace

TEST_CASE_METHOD(Control, "A renewal reseeds first and thaws last") {
  const bool keep_identity = GENERATE(false, true);
  proto::HostMessage request = renew_request();
  request.mutable_renew()->set_keep_identity(keep_identity);
  CHECK(ask(request).done);
  CHECK(journal() == cat("reseed ", entropy, "\nclock 42\n", keep_identity ? "" : "identity clone\n", "thaw\n"));
}

TEST_CASE_METHOD(Control, "A renewal that fails does not thaw") {
  const auto fails = [&](const auto& spoil) {
    proto::HostMessage request = renew_request();
    spoil(*request.mutable_renew());
    return ask(request).error.has_value();
  };
  CHECK(fails([](auto& renew) { renew.set_entropy("short"); }));
  CHECK(fails([](auto& renew) { renew.set_hostname("a\n10.0.0.1 b"); }));
  CHECK(fails([](auto& renew) { renew.set_unix_time_ns(0); }));
  CHECK_THAT(journal(), !Catch::Contains("thaw"));
}

TEST_CASE_METHOD(Control, "After a renewal, a command that was stalled carries on unheard") {
  Call& call = host.start(script("head -c 8M /dev/zero && touch finished && sleep 300"));
  call.stalled = true;
  host.wait_until([&] { return call.unpaid_bytes == stream_window_bytes; });
  REQUIRE(ask(renew_request()).done);
  CHECK(eventually([&] { return std::filesystem::exists(folder / "finished"); }));

  host.cancel(call);
  host.resume(call);
  host.run(script("true"));
  CHECK(process_exists(static_cast<pid_t>(call.pid.value())));
  CHECK(call.output.size() == stream_window_bytes);
  CHECK_FALSE(call.ended);
}

TEST_CASE_METHOD(Control, "Freeze is answered only once all is frozen, and the agent serves meanwhile") {
  make_freezes_stick();
  Call& freeze = host.open(freeze_request(true));
  CHECK(host.run(script("echo served")).output == "served\n");
  CHECK_FALSE(freeze.ended);
  std::filesystem::remove(folder / "stuck");
  CHECK(host.finish(freeze).done);
  CHECK(ask(thaw_request()).done);
  CHECK(journal() == "freeze\nclock 43\nthaw\n");
}

TEST_CASE("A process that is stuck in the kernel fails only a freeze that has to write the disk out") {
  Control agent(std::chrono::milliseconds(20));
  agent.make_freezes_stick();
  CHECK(agent.ask(freeze_request()).done);
  CHECK(agent.ask(freeze_request(true)).error.value().code() == proto::Error::TIMEOUT);
  CHECK(agent.journal() == "freeze\nfreeze\nthaw\n");
}

TEST_CASE_METHOD(Control, "A timeout kills all that a command started, unless the command is one of E2B's") {
  const bool detachable = GENERATE(false, true);
  CHECK(host.run(script("true")).exit.value().status() == 0);
  proto::Command command = script("exec sleep 300");
  command.set_timeout_ms(10);
  command.set_detachable(detachable);
  CHECK(host.run(command).exit.value().timed_out());
  CHECK(journal() == (detachable ? "" : "kill tree\n"));
}

TEST_CASE_METHOD(Control, "After a scrub, only the sandbox itself still has its ended commands") {
  const bool is_clone = GENERATE(false, true);
  if (is_clone) open_file(folder / "clone", O_WRONLY | O_CREAT);
  proto::Command command = script("echo out; echo err >&2");
  command.set_detach(true);
  proto::HostMessage attach, scrub, list;
  attach.mutable_attach()->set_pid(host.run(command).pid.value());
  host.wait_until([&] { return !host.announced_ends.empty(); });

  scrub.mutable_freeze()->set_scrub(true);
  list.mutable_list_unused_pages()->set_count(32);
  CHECK_FALSE(ask(scrub).error);
  CHECK_THAT(host.list_commands().commands(0).command_line(), Catch::Contains("echo out"));
  CHECK_FALSE(ask(list).error);
  CHECK(journal() == "freeze\nwipe\n");
  REQUIRE(ask(is_clone ? renew_request() : thaw_request()).done);
  CHECK(host.list_commands().commands().empty() == is_clone);
  const Call& attached = ask(attach);
  CHECK(attached.output + attached.errors == (is_clone ? "" : "out\nerr\n"));
}

TEST_CASE_METHOD(Control, "A freeze under way gives way to Cancel and to Thaw") {
  make_freezes_stick();
  const Call& cancelled = host.open(freeze_request(true));
  host.cancel(cancelled);
  const Call& overtaken = host.open(freeze_request(true));
  CHECK(ask(thaw_request()).done);
  CHECK_FALSE(cancelled.ended);
  CHECK(overtaken.error.value().code() == proto::Error::CANCELLED);
  CHECK(journal() == "freeze\nthaw\nfreeze\nclock 43\nthaw\n");
}

TEST_CASE_METHOD(Control, "An unknown request is refused, and malformed or oversized messages are survived") {
  REQUIRE(send_packet(host.socket(), "\xff\xff\xff", Wait::yes) == Transfer::done);
  REQUIRE(send_packet(host.socket(), std::string(max_agent_message_bytes + 1, 'x'), Wait::yes) == Transfer::done);
  CHECK(ask({}).error.value().code() == proto::Error::UNSUPPORTED);
  CHECK(host.run(script("echo alive")).output == "alive\n");
}

}  // namespace forkd::test
