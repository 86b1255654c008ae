#include "client/job.h"

#include "tests/audit/records.h"
#include "tests/daemon/rig.h"

namespace forkd::test {
namespace {

proto::Request job_request(const std::vector<std::string>& argv, const proto::SandboxOptions& options = {}) {
  proto::Request request = create_request(options);
  *request.mutable_create()->mutable_command() = client::make_command(argv);
  return request;
}

void cancel_job(Client& client, uint64_t call) {
  proto::Request request;
  request.set_id(call);
  request.mutable_cancel();
  client.connection().send(request);
}

}  // namespace

TEST_CASE("A job gives its sandbox, and then goes on as a command in the renewed guest") {
  Rig rig;
  const bool pooled = GENERATE(false, true);
  if (pooled) {
    rig.admin().set_pool("probe", 1);
    EVENTUALLY(rig.admin().list_pools().at(0).parked() == 1);
  }
  Client acme = rig.tenant("acme");
  proto::SandboxOptions options;
  options.add_env("TOKEN=hunter2");
  const uint64_t call = acme.connection().start(job_request({"identity"}, options));
  const proto::Reply first = acme.connection().receive(call);
  REQUIRE_FALSE(first.last());
  const std::string& id = first.sandbox().id();
  CHECK((first.sandbox().tier() == Sandbox::CLAIM) == pooled);
  CHECK(acme.connection().receive(call).has_started());
  CHECK_THAT(acme.connection().receive(call).data().bytes(), Catch::StartsWith(id));
  CHECK(outcome(acme, call).has_exit());
  CHECK(rig.state(id) == Sandbox::RUNNING);

  const AuditRecords records = audit_records(acme, id);
  REQUIRE(column(records, "kind") == "created exec exit");
  CHECK(records[1]["argv"] == R"(["identity"])");
  CHECK(records[1]["env"] == R"(["TOKEN"])");
  CHECK(records[2]["command"] == records[1]["command"]);
  CHECK(records[2]["status"] == "0");
}

TEST_CASE("A job that is wrong as it stands makes no sandbox") {
  Rig rig;
  const auto run = [&](const proto::Request& request) {
    outcome(rig.admin(), rig.admin().connection().start(request));
  };
  CHECK_FAILS(run(job_request({})), invalid_argument, "empty");
  CHECK_FAILS(run(job_request({std::string("a\0b", 3)})), invalid_argument, "NUL");
  CHECK_FAILS(run(job_request({std::string(200 * kib, 'x')})), invalid_argument, "smaller than");
  proto::Request request = job_request({"ping"});
  request.mutable_create()->mutable_command()->add_env("nameless");
  CHECK_FAILS(run(request), invalid_argument, "KEY=VALUE");
  request = job_request({"ping"});
  request.mutable_create()->mutable_command()->set_workdir("relative");
  CHECK_FAILS(run(request), invalid_argument, "absolute");
  request = job_request({"ping"});
  request.mutable_create()->set_count(1);
  CHECK_FAILS(run(request), invalid_argument, "`count`");
  request = job_request({"ping"});
  request.mutable_create()->set_idempotency_key("once");
  CHECK_FAILS(run(request), invalid_argument, "idempotency key");
  CHECK(audit_records(rig.admin(), "", "created").size() == 1);  // That of the golden boot.
}

TEST_CASE("A job whose command cannot be sent gives its sandbox before the error") {
  Rig rig;
  // The variables fit by their text, but not with the bytes that frame each of them.
  proto::SandboxOptions options;
  for (int count = 0; count < 4000; ++count) options.add_env("A=1");
  std::string id;
  const auto note = [&](const Sandbox& sandbox) { id = sandbox.id(); };
  CHECK_FAILS(rig.admin().run_job("probe", client::make_command({std::string(112 * kib, 'x')}), note, options),
              invalid_argument, "smaller than");
  CHECK(rig.answers(id));
  CHECK_THAT(column(audit_records(rig.admin(), id), "kind"), Catch::StartsWith("created exec exit"));
}

TEST_CASE("A job that is cancelled leaves no sandbox but the one that it has named") {
  Rig rig;
  Client client = rig.tenant("acme");
  std::set<std::string> named;
  for (int round = 0; round < 20; ++round) {
    const uint64_t call = client.connection().start(job_request({"ping"}));
    std::this_thread::sleep_for(round * 1ms);
    cancel_job(client, call);
    const proto::Reply first = client.connection().receive(call);
    if (first.has_sandbox()) named.insert(first.sandbox().id());
    if (!first.last()) last_reply(client, call);
  }
  const uint64_t call = client.connection().start(job_request({"spin"}));
  named.insert(client.connection().receive(call).sandbox().id());
  cancel_job(client, call);
  CHECK_FAILS(outcome(client, call), cancelled, "cancelled");

  std::set<std::string> living;
  for (const Sandbox& sandbox : client.list_sandboxes()) living.insert(sandbox.id());
  CHECK(living == named);
}

TEST_CASE("A job ends as a command does, by its timeout, its guest's crash or its detaching") {
  Rig rig;
  proto::Command command = client::make_command({"spin"});
  command.set_timeout_ms(1);
  client::Job late(rig.admin().connection(), "probe", {}, command);
  CHECK(late.finish().timed_out());
  rig.admin().remove(late.sandbox().id());

  client::Job crashing(rig.admin().connection(), "probe", {}, client::make_command({"crash"}));
  CHECK_FAILS(crashing.finish(), guest_failed, "guest");

  command = client::make_command({"ping"});
  command.set_detach(true);
  client::Job detached(rig.admin().connection(), "probe", {}, command);
  CHECK(detached.finish().status() == 0);
  CHECK(column(audit_records(rig.admin(), detached.sandbox().id()), "kind") == "created exec detached");
}

}  // namespace forkd::test
