#include <poll.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include <filesystem>

#include "tests/daemon/rig.h"

namespace forkd::test {
namespace {

void churn(uint32_t cycles) {
  Rig rig;
  const auto cycle = [&](uint32_t number) {
    Client client = rig.daemon.connect();
    const std::string id = client.create("probe").id();
    rig.write(id, 0, 4, number + 1);
    if (number % 20 == 0) {
      client.remove(client.branch(id).front().id());
      client.pause(id);
      client.resume(id);
    }
    client.remove(id);
  };
  const Footprint before = rig.baseline();
  for (uint32_t number = 1; number <= cycles; ++number) cycle(number);
  rig.require_back_at(before);
  CHECK(std::filesystem::file_size(rig.daemon.state_dir() + "/running") < 5 * mib);
}

void limit_file_size(pid_t pid, rlim_t bytes) {
  const rlimit limit{.rlim_cur = bytes, .rlim_max = RLIM_INFINITY};
  check(::prlimit(pid, RLIMIT_FSIZE, &limit, nullptr), "limit the daemon's files");
}

proto::Request kernel_part(uint64_t call) {
  proto::Request part;
  part.set_id(call);
  part.mutable_boot_part()->set_kernel(std::string(mib, 'k'));
  return part;
}

}  // namespace

TEST_CASE("A command's timeout holds although its guest hangs") {
  Rig rig;
  proto::Command command = client::make_command({"spin"});
  command.set_timeout_ms(10);
  CHECK(rig.admin().run_command(rig.create(), command).timed_out);
}

TEST_CASE("Mistaken requests get a clear error and leave nothing behind") {
  Rig rig;
  const Footprint before = rig.baseline();
  Client& client = rig.admin();
  CHECK_FAILS(client.create("absent"), not_found, "absent");
  CHECK_FAILS(client.create("../probe"), invalid_argument, "name");
  CHECK_FAILS(client.inspect("absent"), not_found, "no sandbox absent");
  CHECK_FAILS(client.inspect(""), invalid_argument, "names no sandbox");
  CHECK_FAILS(outcome(client, client.connection().start({})), unsupported, "does not know this request");
  CHECK_FAILS(client.create(std::string(mib, 'x')), invalid_argument, "must fit");
  CHECK_FAILS(client.boot(boot_request().boot(), [](const auto&) {}), invalid_argument, "no kernel");
  const auto upload_junk = [](const Client::SendPart& send) { send(kernel_part(0).boot_part()); };
  CHECK_FAILS(client.boot(boot_request().boot(), upload_junk), invalid_argument, "kernel");

  const std::string id = rig.create();
  const client::RunResult missing = client.run(id, {"absent"});
  CHECK(missing.status == 127);
  CHECK_THAT(missing.err, Catch::Contains("no such command"));
  CHECK_FAILS(client.run(id, {}), invalid_argument, "the command is empty");
  CHECK(rig.answers(id));
  client.remove(id);
  rig.require_back_at(before);
}

TEST_CASE("A bad frame gets a clear error and closes only its connection") {
  Rig rig;
  const Footprint before = rig.baseline();
  const auto send_raw = [&](const std::string& bytes) {
    Client client = rig.daemon.connect();
    proto::SandboxOptions tied;
    tied.set_remove_on_disconnect(true);
    client.create("probe", tied);
    write_all(client.connection().fd(), bytes_of(bytes), "the socket");
    ::shutdown(client.connection().fd(), SHUT_WR);
    client.connection().receive();
  };
  const auto framed = [](std::string_view payload) {
    std::string frame;
    append_frame(frame, payload);
    return frame;
  };
  CHECK_FAILS(send_raw(framed("\xff\xff\xff")), invalid_argument, "not a well-formed Request");
  CHECK_FAILS(send_raw(framed("")), invalid_argument, "ID other than 0");
  CHECK_FAILS(send_raw("\x7f\xff\xff\xff"), invalid_argument, "frame");
  CHECK_FAILS(send_raw(framed("cut short").substr(0, 7)), invalid_argument, "ended inside a frame");
  rig.require_back_at(before);
}

TEST_CASE("A guest that crashes or hangs, or whose VMM is killed, ends alone") {
  Rig rig;
  const Footprint before = rig.baseline();
  const std::string neighbour = rig.create(), crashing = rig.create(), hung = rig.create();
  CHECK_FAILS(rig.admin().run(crashing, {"crash"}), guest_failed, "guest");
  CHECK(rig.admin().inspect(crashing).cause() == Sandbox::FAILURE);
  CHECK_FAILS(rig.answers(crashing), guest_failed, "has ended");

  const Sandbox killed = rig.admin().create("probe");
  send_signal(static_cast<pid_t>(killed.vmm_pid()), SIGKILL);
  EVENTUALLY(rig.state(killed.id()) == Sandbox::ENDED);
  CHECK_THAT(rig.admin().inspect(killed.id()).end_reason(), Catch::Contains("killed"));

  const uint64_t spin = rig.hang(hung);
  proto::Request request;
  request.mutable_pause()->set_id(hung);
  const uint64_t pause = rig.admin().connection().start(request);
  CHECK(rig.answers(neighbour));
  rig.admin().remove(hung);
  CHECK_FAILS(outcome(rig.admin(), spin), cancelled, "it was removed");
  CHECK_FAILS(outcome(rig.admin(), pause), not_found, "removed");
  rig.admin().remove(neighbour);
  rig.require_back_at(before);
}

TEST_CASE("A commit gives up on a hung guest", "[.long]") {
  Rig rig;
  const Footprint before = rig.baseline();
  const std::string id = rig.create();
  rig.hang(id);
  CHECK_FAILS(rig.admin().commit(id, "never"), timeout, "did not answer");
  rig.admin().remove(id);
  rig.require_back_at(before);
}

TEST_CASE("A client that vanishes in mid-create or mid-upload leaves nothing behind") {
  constexpr uint32_t count = 200;
  Rig rig({.config = cat("limits.growth_reserve = 0\nlimits.memory_overcommit = 1000\nlimits.sandboxes = ", count)});
  const Footprint before = rig.baseline();
  proto::Request many = create_request();
  many.mutable_create()->set_count(count);
  {
    Client client = rig.daemon.connect();
    client.connection().start(many);
    client.status();
  }
  rig.require_back_at(before);
  {
    Client client = rig.daemon.connect();
    const uint64_t boot = client.connection().start(boot_request(patient()));
    for (int part = 0; part < 12; ++part) client.connection().send(kernel_part(boot));
  }
  rig.require_back_at(before);
  // This fits only if all of their room has come back.
  CHECK(rig.admin().create_many(many.create()).size() == count);
}

TEST_CASE("A client that vanishes while its upload is held back leaves the queue") {
  Rig rig({.config = "limits.sandboxes = 1"});
  rig.create();
  std::optional client(rig.daemon.connect());
  client::Connection& connection = client->connection();
  const uint64_t boot = connection.start(boot_request(patient()));
  for (int part = 0; part < 16; ++part) connection.queue(kernel_part(boot));
  for (pollfd socket{.fd = connection.fd(), .events = POLLOUT};
       connection.has_queued() && ::poll(&socket, 1, 500) > 0;) {
    connection.write_available();
  }
  CHECK(connection.has_queued());
  EVENTUALLY(rig.admin().status().queued() == 1);
  client.reset();
  EVENTUALLY(rig.admin().status().queued() == 0);
}

TEST_CASE("Churn ends at the baseline") {
  churn(200);
}

TEST_CASE("10,000 cycles end at the baseline", "[.long]") {
  churn(10'000);
}

TEST_CASE("Updates do not grow the journal without bound, and a rewrite that fails leaves no draft") {
  Rig rig({.flags = {"--on-stop", "keep"}});
  const std::string journal = rig.daemon.state_dir() + "/running", draft = journal + ".new";
  // The first rewrite finds the disk full.
  REQUIRE(std::filesystem::is_character_file("/dev/full"));
  std::filesystem::create_symlink("/dev/full", draft);
  proto::UpdateRequest update;
  update.set_sandbox(rig.create());
  for (int round = 0; round < 500; ++round) {
    (*update.mutable_labels())["note"] = cat(round, std::string(30 * kib, '.'));
    rig.admin().update(update);
  }
  CHECK_THAT(rig.daemon.log(), Catch::Contains("running.new"));
  REQUIRE_FALSE(std::filesystem::exists(draft));
  CHECK(std::filesystem::file_size(journal) < 5 * mib);
  replace_file(draft, "as a kill leaves it");
  rig.start();
  CHECK_FALSE(std::filesystem::exists(draft));
  CHECK(rig.admin().inspect(update.sandbox()).labels().at("note").starts_with("499."));
}

TEST_CASE("A flipped byte gives an error that names the snapshot, never a wrong page") {
  const Setup setup{.flags = {"--prefetch", GENERATE("on-demand", "working-set", "eager")}};
  Rig rig(setup);
  rig.publish("flawed", 1024, 1);
  const std::string snapshot_id = rig.admin().inspect_snapshot("flawed").id();
  rig.daemon.stop(SIGTERM);
  rig.damage(snapshot_id);
  rig.start(setup);
  CHECK_FAILS(rig.admin().verify_snapshot("flawed"), damaged, snapshot_id);
  // The damage may come to light before, during or after the start.
  CHECK_THROWS_WITH(rig.checksum(rig.create("flawed"), 0, 1024), Catch::Contains(snapshot_id));
  EVENTUALLY(rig.vms().empty());
  rig.admin().remove_snapshot("flawed");
  CHECK(rig.answers(rig.create()));
}

TEST_CASE("A sandbox stays tied to its connection unless `keep` succeeds") {
  Rig rig;
  proto::SandboxOptions tied;
  tied.set_remove_on_disconnect(true);
  std::optional client(rig.daemon.connect());
  const std::string kept = client->create("probe", tied).id(), refused = client->create("probe", tied).id();
  const auto keep = [&](const std::string& id) {
    proto::Request request;
    request.mutable_keep()->add_sandboxes(id);
    outcome(*client, client->connection().start(request));
  };
  keep(kept);
  limit_file_size(rig.daemon.pid(), 0);
  CHECK_FAILS(keep(refused), exhausted, "/running");
  limit_file_size(rig.daemon.pid(), RLIM_INFINITY);
  client.reset();
  EVENTUALLY(rig.state(refused) == Sandbox::ENDED);
  CHECK(rig.admin().inspect(refused).cause() == Sandbox::DISCONNECT);
  CHECK(rig.answers(kept));
}

TEST_CASE("A full disk leaves the earlier state whole") {
  Rig rig;
  const std::string earlier = rig.publish("saved", 64, 1);
  const Footprint before = rig.baseline();
  const std::string id = rig.create(), paused = rig.create("saved");
  rig.admin().pause(paused);
  rig.write(id, 0, 1024, 2);
  const std::string sum = rig.checksum(id, 0, 1024);
  for (const rlim_t bytes : {mib, uint64_t{0}}) {
    limit_file_size(rig.daemon.pid(), bytes);
    CHECK_FAILS(rig.admin().commit(id, "saved"), exhausted, "cannot");
    CHECK_FAILS(rig.admin().pause(id), exhausted, "cannot");
    CHECK_FAILS(rig.admin().branch(id), exhausted, "cannot");
    CHECK(rig.checksum(id, 0, 1024) == sum);
  }
  CHECK_FAILS(rig.create(), exhausted, "cannot");
  CHECK_FAILS(rig.admin().resume(paused), exhausted, "cannot");
  rig.admin().remove(id);

  limit_file_size(rig.daemon.pid(), RLIM_INFINITY);
  rig.admin().resume(paused);
  CHECK(rig.checksum(paused, 0, 64) == earlier);
  rig.admin().remove(paused);
  rig.start();
  rig.require_back_at(before);
  CHECK(rig.checksum(rig.create("saved"), 0, 64) == earlier);
}

}  // namespace forkd::test
