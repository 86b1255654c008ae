#include "client/client.h"

#include <poll.h>

#include <catch2/catch.hpp>
#include <csignal>

#include "base/file.h"
#include "base/random.h"
#include "base/units.h"
#include "client/volumes.h"
#include "proto/errors.h"
#include "tests/client/mock_daemon.h"

namespace forkd::client {
namespace {

using proto::Reply;
using proto::Request;
using test::MockDaemon;

template <typename Call>
Error error_of(Call call) {
  try {
    call();
  } catch (const Error& error) {
    return error;
  }
  throw std::logic_error("the call succeeded");
}

TEST_CASE("with no daemon, the error says how to start one") {
  const test::TempDir folder;
  const Error error = error_of([&] { Client client(folder / "socket"); });
  CHECK(error.code() == ErrorCode::unavailable);
  CHECK_THAT(error.what(), Catch::Contains(folder / "socket") && Catch::Contains("running `forkd`"));
}

TEST_CASE("a call's error keeps its code and message, and the connection stays usable") {
  MockDaemon daemon([](MockDaemon&, const Request& request) {
    if (request.create().snapshot() == "absent") fail(ErrorCode::not_found, "no such snapshot");
    return false;
  });
  Client client(daemon.socket_path());
  const Error error = error_of([&] { client.create("absent"); });
  CHECK(error.code() == ErrorCode::not_found);
  CHECK(std::string(error.what()) == "no such snapshot");
  CHECK(client.create("base").id() == MockDaemon::sandbox_id);
}

TEST_CASE("a job is one call, which reports its sandbox even if the command cannot start") {
  MockDaemon daemon;
  Client client(daemon.socket_path());
  std::vector<std::string> reported;
  const auto note = [&](const proto::Sandbox& sandbox) { reported.push_back(sandbox.id()); };
  const std::string input = random_bytes(mib);
  CHECK((client.run_job("base", make_command({"cat"}), note, {}, input).out == input));
  proto::Command stranger = make_command({"true"});
  stranger.set_user("absent");
  CHECK(error_of([&] { client.run_job("base", stranger, note); }).code() == ErrorCode::invalid_argument);
  CHECK(reported == std::vector<std::string>(2, MockDaemon::sandbox_id));
  CHECK(daemon.requests(Request::kExec).empty());
}

TEST_CASE("a job's command is cancelled if the callback for its sandbox throws") {
  MockDaemon daemon;
  Client client(daemon.socket_path());
  const auto refuse = [](const proto::Sandbox&) { fail(ErrorCode::conflict, "not wanted"); };
  CHECK(error_of([&] { client.run_job("base", make_command({"wait"}), refuse); }).code() == ErrorCode::conflict);
  client.status();
  CHECK(daemon.requests(Request::kCancel).size() == 1);
}

TEST_CASE("a job fails and leaves no sandbox if the daemon ignores its command") {
  MockDaemon daemon([](MockDaemon& self, const Request& request) {
    Reply reply;
    reply.mutable_sandbox()->set_id("idle");
    if (request.has_create()) self.send(request.id(), reply);
    return request.has_create();
  });
  Client client(daemon.socket_path());
  const Error error = error_of([&] { client.run_job("base", make_command({"true"}), [](const proto::Sandbox&) {}); });
  CHECK(error.code() == ErrorCode::unsupported);
  CHECK(daemon.requests(Request::kRemove).at(0).remove().id() == "idle");
}

TEST_CASE("a list that comes in parts is joined") {
  MockDaemon daemon([](MockDaemon& self, const Request& request) {
    for (const int part : {0, 1, 2}) {
      Reply reply;
      reply.mutable_sandboxes()->add_sandboxes()->set_id(cat(part));
      self.send(request.id(), reply, part == 2);
    }
    return true;
  });
  const auto sandboxes = Client(daemon.socket_path()).list_sandboxes();
  REQUIRE(sandboxes.size() == 3);
  CHECK(sandboxes[2].id() == "2");
}

TEST_CASE("a daemon that breaks off or talks nonsense gives an error") {
  const auto [bytes, message] = GENERATE(table<std::string, std::string>({
      {"", "closed the connection"},
      {std::string("\0\0\0\x09half", 8), "closed the connection"},
      {std::string("\0\0\0\x01\xff", 5), "malformed"},
      {"HTTP/1.1 400", "exceeds the limit"},
      {std::string("\0\0\0\x06\x08\x01\x10\x01\x22\0", 10), "unexpected kind"},
  }));
  MockDaemon daemon([sent = bytes](MockDaemon& self, const Request&) {
    self.send_bytes(sent);
    self.hang_up();
    return true;
  });
  CHECK_THROWS_WITH(Client(daemon.socket_path()).status(), Catch::Contains(message));
}

TEST_CASE("the daemon's reason for hanging up is reported, even in the middle of a long write") {
  MockDaemon daemon([](MockDaemon& self, const Request&) {
    Reply reply;
    *reply.mutable_error() = to_proto(Error(ErrorCode::exhausted, "too many connections"));
    self.send(0, reply);
    self.hang_up();
    return true;
  });
  Client client(daemon.socket_path());
  client.connection().start({});
  CHECK_THROWS_WITH(client.create(std::string(2 * mib, 'x')), "too many connections");
}

TEST_CASE("a pipeline far larger than the socket's buffers completes, with a typed call in its midst") {
  MockDaemon daemon;
  Client client(daemon.socket_path());
  Request request;
  request.mutable_create()->set_snapshot(std::string(200, 'x'));
  std::vector<uint64_t> sent(5000);
  for (uint64_t& id : sent) id = client.connection().start(request);
  CHECK(client.status().api_version() == 1);
  std::vector<uint64_t> answered(sent.size());
  for (uint64_t& id : answered) id = client.connection().receive().id();
  CHECK(answered == sent);
}

TEST_CASE("run keeps the two outputs and the status apart") {
  MockDaemon daemon;
  Client client(daemon.socket_path());
  const RunResult result = client.run("id", {"echo", "out", "err"});
  CHECK(result.out == "out");
  CHECK(result.err == "err");
  CHECK(client.run("id", {"exit", "7"}).status == 7);
  CHECK(client.run("id", {"late"}).timed_out);
}

TEST_CASE("input of any size comes back whole, within the credit window") {
  const std::string input = random_bytes(GENERATE(as<size_t>(), 0, 1, 256 * kib, 256 * kib + 1, 8 * mib));
  MockDaemon daemon;
  Client client(daemon.socket_path());
  CHECK((client.run("id", {"cat"}, input).out == input));

  const Fd source = make_memory_file("in");
  const Fd sink = make_memory_file("out");
  write_at(source.get(), bytes_of(input), 0, "input");
  client.exec("id", make_command({"cat"}), {.in = source.get(), .out = sink.get()});
  CHECK((read_file(cat("/proc/self/fd/", sink.get())) == input));
}

TEST_CASE("a command that ignores its input ends although input remains") {
  MockDaemon daemon;
  Client client(daemon.socket_path());
  CHECK(client.run("id", {"exit", "3"}, std::string(4 * mib, 'x')).status == 3);
  CHECK(client.run("id", {"cat"}, "next").out == "next");
}

TEST_CASE("signals and sizes reach the command") {
  MockDaemon daemon;
  std::string out;
  const ExecStreams streams{
      .out = [&](std::string_view bytes) { out += bytes; },
      .on_started =
          [](uint32_t, ExecControl& control) {
            proto::TerminalSize size;
            size.set_rows(50);
            size.set_columns(132);
            control.resize(size);
            control.signal(SIGTERM);
          },
  };
  CHECK(Client(daemon.socket_path()).exec("id", make_command({"wait"}), streams).signal() == SIGTERM);
  CHECK(out == "ready50x132");
}

TEST_CASE("events are served while nobody reads the output") {
  MockDaemon daemon;
  const Pipe output = make_pipe();
  struct Full {};
  int events_while_full = 0;
  const ExecStreams streams{
      .out = output.write_end.get(),
      // This is readable from the first byte on, so the callback sees the pipe fill up.
      .event_fd = output.read_end.get(),
      .on_event =
          [&](ExecControl&) {
            pollfd room{.fd = output.write_end.get(), .events = POLLOUT};
            if (::poll(&room, 1, 0) == 0 && ++events_while_full == 100) throw Full();
          },
  };
  CHECK_THROWS_AS(Client(daemon.socket_path()).exec("id", make_command({"yes"}), streams), Full);
}

TEST_CASE("a callback that throws cancels the command, and its late replies are dropped") {
  MockDaemon daemon;
  Client client(daemon.socket_path());
  const ExecStreams streams{.out = [](std::string_view) { throw std::range_error("enough"); }};
  CHECK_THROWS_AS(client.exec("id", make_command({"yes"}), streams), std::range_error);
  Request status;
  status.mutable_status();
  client.connection().start(status);
  CHECK(client.connection().receive().has_status());
  CHECK(daemon.requests(Request::kCancel).size() == 1);
}

TEST_CASE("an upload is cancelled if its source fails, and not if the daemon has ended it") {
  MockDaemon daemon([](MockDaemon& self, const Request& request) {
    if (request.has_import_volume()) self.send(request.id(), {}, false);
    if (request.has_volume_data() && request.volume_data().offset() == 0) fail(ErrorCode::exhausted, "no room");
    return request.has_import_volume() || request.has_volume_data();
  });
  Client client(daemon.socket_path());
  const auto refused = [&](const TakeVolumeData& send) {
    send(0, "first");
    client.status();  // The refusal arrives ahead of this answer.
    send(page_bytes, "second");
  };
  CHECK_THROWS_WITH(import_volume(client.connection(), "v", mib, refused), "no room");
  const auto broken = [](const TakeVolumeData&) { throw std::range_error("unreadable"); };
  CHECK_THROWS_AS(import_volume(client.connection(), "v", mib, broken), std::range_error);
  client.status();
  CHECK(daemon.requests(Request::kVolumeData).size() == 1);
  REQUIRE(daemon.requests(Request::kCancel).size() == 1);
  CHECK(daemon.requests(Request::kCancel)[0].id() == daemon.requests(Request::kImportVolume).at(1).id());
}

TEST_CASE("a refused boot stops the upload") {
  MockDaemon daemon([](MockDaemon&, const Request& request) {
    if (request.has_boot()) fail(ErrorCode::exhausted, "no memory");
    return false;
  });
  proto::BootPart part;
  part.set_kernel(std::string(mib, 'k'));
  int sent = 0;
  const auto upload = [&](const Client::SendPart& send) {
    for (; sent < 100; ++sent) send(part);
  };
  CHECK_THROWS_WITH(Client(daemon.socket_path()).boot({}, upload), "no memory");
  CHECK(sent < 3);
}

}  // namespace
}  // namespace forkd::client
