#include <filesystem>
#include <sstream>

#include "tests/audit/records.h"
#include "tests/daemon/rig.h"

namespace forkd::test {
namespace {

ProgramResult forkctl_audit(const Rig& rig, std::vector<std::string> arguments) {
  arguments.insert(arguments.begin(), "audit");
  return rig.forkctl(std::move(arguments));
}

proto::SandboxOptions labelled(const std::string& key, const std::string& value) {
  proto::SandboxOptions options;
  (*options.mutable_labels())[key] = value;
  return options;
}

}  // namespace

TEST_CASE("The audit log tells a sandbox's life, without the values of its variables") {
  Rig rig;
  Client acme = rig.tenant("acme");
  proto::SandboxOptions options = labelled("model", "m-1");
  options.add_env("TOKEN=hunter2");
  const proto::Sandbox made = acme.create("probe", options);
  const std::string& id = made.id();
  acme.run(id, {"write", "0", "512", "1"});
  const int failed = rig.admin().run(id, {"no-such-command"}).status;
  proto::Request nameless = exec_request(id, {"ping"});
  nameless.mutable_exec()->mutable_command()->add_env("hunter2");
  CHECK(last_reply(acme, acme.connection().start(nameless)).has_error());
  const std::string branch = acme.branch(id).at(0).id();
  const std::string snapshot_id = acme.commit(id, "kept").id();
  acme.pause(id);
  rig.start();
  rig.admin().resume(id);
  rig.admin().remove(id);

  const AuditRecords records = audit_records(rig.admin(), id);
  REQUIRE(column(records, "kind") == "created exec exit exec exit exec exit call paused resumed ended");
  for (const AuditRecord& record : records) {
    CHECK(record["tenant"] == "acme");
    CHECK(record["labels"] == R"({"model":"m-1"})");
  }
  CHECK(records[0]["snapshot_id"] == made.snapshot_id());
  CHECK(records[0]["tier"] == lower_case(Sandbox::Tier_Name(made.tier())));
  CHECK(records[1]["argv"] == R"(["write","0","512","1"])");
  CHECK(records[1]["env"] == R"(["TOKEN"])");
  CHECK(records[2]["command"] == records[1]["command"]);
  CHECK(records[2]["status"] == "0");
  CHECK_FALSE(records[2]["duration_ms"].empty());
  CHECK(records[3]["by"] == "admin");
  CHECK(records[4]["status"] == cat(failed));
  CHECK_THAT(records[6]["error"], Catch::Contains("KEY=VALUE"));
  CHECK(records[7]["snapshot_id"] == snapshot_id);
  CHECK(records[8].number("private_memory_bytes") >= 512 * page_bytes);
  CHECK(records[10]["cause"] == "request");
  CHECK(audit_records(rig.admin(), branch).at(0)["branched_from"] == id);
  CHECK(audit_records(rig.admin(), "", "lost").empty());

  const std::string stored = read_file(rig.daemon.state_dir() + "/audit/acme/0000000000000001.jsonl");
  CHECK_THAT(stored, Catch::Contains("TOKEN") && !Catch::Contains("hunter2"));
}

TEST_CASE("A tenant reads only its own audit records, and forkctl filters them") {
  Rig rig;
  Client acme = rig.tenant("acme"), other = rig.tenant("other");
  const std::string first = acme.create("probe", labelled("agent", "a")).id();
  const std::string second = other.create("probe", labelled("agent", "b")).id();
  acme.run(first, {"ping", "\x1b[2J\nforged\xc2\x9b\xff"});
  CHECK(column(audit_records(other), "sandbox") == second);
  CHECK(audit_records(other, first).empty());
  proto::AuditRequest request;
  request.set_tenant("acme");
  CHECK_FAILS(audit_records(other, request), permission_denied, "another tenant");

  const auto shown = [&](std::vector<std::string> arguments) {
    arguments.emplace_back("--json");
    const ProgramResult result = forkctl_audit(rig, std::move(arguments));
    REQUIRE(result.status == 0);
    AuditRecords records;
    std::istringstream lines(result.output);
    for (std::string line; std::getline(lines, line);) records.emplace_back(line);
    return records;
  };
  const AuditRecords all = shown({"--sandbox", first.substr(0, 8)});
  REQUIRE(column(all, "kind") == "created exec exit");
  CHECK(column(shown({"--label", "agent=b"}), "sandbox") == second);
  CHECK(column(shown({"--tenant", "other"}), "sandbox") == second);
  CHECK(column(shown({"--tenant", "acme", "--kind", "exit", "--kind", "created"}), "kind") == "created exit");
  CHECK(column(shown({"--tenant", "acme", "--since", all[1]["time"]}), "kind") == "exec exit");
  CHECK(shown({"--since", "1h"}).size() == shown({}).size());
  CHECK(shown({"--since", "2200-01-01"}).empty());

  const std::string text = forkctl_audit(rig, {"--sandbox", first}).output;
  CHECK(std::ranges::count(text, '\n') == 3);
  CHECK(std::ranges::all_of(text, [](char c) { return c == '\n' || (c >= ' ' && c <= '~'); }));
  CHECK_THAT(text, Catch::Contains(cat(" acme ", first, " exit status=0 ")));
  CHECK_THAT(forkctl_audit(rig, {"--kind", "exce"}).output, Catch::Contains("there are created, "));
  CHECK_THAT(forkctl_audit(rig, {"--since", "2030-01-31 9h"}).output, Catch::Contains("--since takes"));
}

TEST_CASE("A command that never ends, and changes that cannot be collected, are recorded as such") {
  Rig rig;
  proto::SandboxOptions options;
  options.set_audit_changes(true);
  const std::string id = rig.admin().create("probe", options).id();
  proto::Request detached = exec_request(id, {"ping"});
  detached.mutable_exec()->mutable_command()->set_detach(true);
  outcome(rig.admin(), rig.admin().connection().start(detached));
  rig.admin().remove(id);
  const AuditRecords records = audit_records(rig.admin(), id);
  REQUIRE(column(records, "kind") == "created exec detached changes exit ended");
  CHECK(records[3]["incomplete"] == "the guest's agent cannot tell");
  CHECK(records[4]["error"] == "its sandbox ended first");
}

TEST_CASE("The audit log owns up to a daemon that was killed") {
  Rig rig;
  const std::string id = rig.create();
  REQUIRE(audit_records(rig.admin(), id).size() == 1);
  rig.daemon.stop(SIGKILL);
  rig.start();
  CHECK(column(audit_records(rig.admin(), id), "kind") == "created adopted");
  CHECK(audit_records(rig.admin(), "", "lost").size() == 1);
  CHECK_THAT(forkctl_audit(rig, {"--sandbox", id}).output, Catch::Contains("Records may be missing"));
}

TEST_CASE("While a tenant's audit log cannot be written its work is refused, and no record is lost") {
  Rig rig;
  Client acme = rig.tenant("acme");
  audit_records(rig.admin());
  const std::string obstacle = rig.daemon.state_dir() + "/audit/acme";
  replace_file(obstacle, "");
  const std::string id = acme.create("probe", labelled("bulk", std::string(30 * kib, 'x'))).id();
  size_t commands = 0;
  const auto run_many = [&] {
    for (; commands < 100; ++commands) acme.run(id, {"ping"});
  };
  CHECK_REFUSED(run_many(), "audit");
  CHECK_REFUSED(acme.create("probe"), "audit");
  CHECK_FAILS(audit_records(acme), exhausted, "wait in memory");
  CHECK(rig.answers(rig.create()));
  acme.remove(id);

  std::filesystem::remove(obstacle);
  acme.create("probe");
  CHECK(audit_records(acme, id).size() == 2 * commands + 2);
}

TEST_CASE("The audit log can be turned off") {
  Rig rig({.config = "audit.enabled = false"});
  CHECK(rig.answers(rig.create()));
  CHECK_FAILS(audit_records(rig.admin()), unsupported, "keeps no audit log");
  CHECK_FALSE(std::filesystem::exists(rig.daemon.state_dir() + "/audit"));
}

}  // namespace forkd::test
