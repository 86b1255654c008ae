#include <catch2/catch.hpp>
#include <filesystem>
#include <set>

#include "base/file.h"
#include "base/install_paths.h"
#include "client/files.h"
#include "tests/audit/records.h"
#include "tests/linux/mocks.h"

namespace forkd::test {
namespace {

AuditRecords records_of(const std::string& sandbox, const std::string& kind) {
  client::Client client = api();
  return audit_records(client, sandbox, kind);
}

std::string sha256_of(const std::string& path) {
  return host_output({"sha256sum", path}).substr(0, 64);
}

TEST_CASE("the changes of a job's first command are tracked from its start") {
  proto::SandboxOptions options;
  options.set_audit_changes(true);
  std::string id;
  const auto note_id = [&](const proto::Sandbox& sandbox) { id = sandbox.id(); };
  REQUIRE(api().run_job(base_golden(), client::make_command({"mkdir", "/first"}), note_id, options).status == 0);
  api().remove(id);
  CHECK(records_of(id, "changes").at(0)["created"] == R"(["/first"])");
}

TEST_CASE("the audit log has nothing that would confirm a guess at a secret") {
  const Guest guest(base_golden());
  client::Client client = api();
  client::Files(client.connection(), guest.id()).write("/run/secrets/PIN", "1234", {.make_parents = true});
  const AuditRecord written = records_of(guest.id(), "file").at(0);
  CHECK(written["path"] == "/run/secrets/PIN");
  CHECK(written["sha256"].empty());
}

TEST_CASE("the audit log has the hashes of files, the end of detached commands, and the paths that changed") {
  proto::SandboxOptions options;
  options.set_audit_changes(true);
  std::optional<Guest> guest(api().create(one_vcpu_golden(), options));
  const std::string id = guest->id();
  client::Client client = api();
  client::Files files(client.connection(), id);

  const TempDir local;
  std::filesystem::create_directory(local / "tree");
  replace_file(local / "tree/data", pattern_bytes(1, 1));
  files.copy_in(local / "tree", "/srv");
  files.write("/srv/note", "note");
  guest->shell(R"sh(mv /srv/note "$(printf '/srv/\033[2J\n\377')"; echo x >>/etc/issue; rm /etc/debian_version
                    touch /tmp/brief; rm /tmp/brief)sh");
  files.copy_out("/srv", local / "back");
  const AuditRecords moved = records_of(id, "file");
  REQUIRE(column(moved, "direction") == "in in out out");
  CHECK(moved[0]["entry"] == "tree/data");
  CHECK(moved[0]["sha256"] == sha256_of(local / "tree/data"));
  CHECK(moved[0].number("bytes") == mib);
  CHECK(moved[1]["path"] == "/srv/note");
  const bool odd_name_first = moved[2]["entry"] != "tree/data";
  CHECK(moved[odd_name_first ? 3 : 2]["sha256"] == moved[0]["sha256"]);
  CHECK(moved[odd_name_first ? 2 : 3]["sha256"] == moved[1]["sha256"]);
  CHECK(moved[odd_name_first ? 2 : 3]["entry"] == "\x1b[2J\n\\xff");

  const UnreadCommand cut_off(*guest, {"sh", "-c", "until test -e /tmp/go; do sleep 0.2; done; exit 4"});
  api().pause(id);
  const AuditRecords changes = records_of(id, "changes");
  REQUIRE(changes.size() == 1);
  CHECK_THAT(changes[0]["created"], Catch::Contains(R"("/srv/tree")") && Catch::Contains(R"("/srv/tree/data")") &&
                                        !Catch::Contains("note") && !Catch::Contains("brief"));
  CHECK_THAT(changes[0]["written"], Catch::Contains(R"("/etc/issue")"));
  CHECK(changes[0]["removed"] == R"(["/etc/debian_version"])");

  api().resume(id);
  forkctl({"exec", "-d", id, "--", "sh", "-c", "touch /tmp/go; exit 3"});
  CHECK(eventually([&] { return records_of(id, "exit").size() == 3; }));
  CHECK_THAT(column(records_of(id, "exit"), "status"), Catch::Equals("0 3 4") || Catch::Equals("0 4 3"));
  CHECK(records_of(id, "detached").at(0).number("pid") == cut_off.pid());
  guest.reset();
  CHECK(records_of(id, "changes").at(1)["created"] == R"(["/tmp/go"])");
  CHECK(records_of(id, "ended").at(0).number("cpu_ms") > 0);
}

TEST_CASE("a flood of denials is counted, and hides no connection that is made") {
  // With this label, a minute's budget is spent in 34 records.
  constexpr size_t denials = 100, connections = 37;
  const Rules rules = echo_rules();
  proto::SandboxOptions options;
  options.mutable_allow()->Add(rules.begin(), rules.end());
  (*options.mutable_labels())["bulk"] = std::string(30 * kib, 'x');
  const Guest guest(api().create(one_vcpu_golden(), options));
  guest.shell(forget_localhost);
  const auto count_echoes = [&](size_t tries, uint16_t port) {
    const char* script = R"(
import socket, sys
address, echoes = (socket.gethostbyname('localhost'), int(sys.argv[2])), 0
for _ in range(int(sys.argv[1])):
    try:
        with socket.create_connection(address) as each:
            each.send(b'x')
            echoes += len(each.recv(1))
    except ConnectionError:
        pass
print(echoes)
)";
    return std::stoull(guest.output({"python3", "-c", script, cat(tries), cat(port)}));
  };
  CHECK(count_echoes(denials, mocks().forbidden) == 0);
  CHECK(count_echoes(connections, mocks().echo) == connections);

  std::map<std::string, size_t> written;
  for (const AuditRecord& record : records_of(guest.id(), "egress")) ++written[record["decision"]];
  size_t counted = 0;
  for (const AuditRecord& record : records_of(guest.id(), "lost")) counted += record.number("records");
  CHECK(counted > 0);
  CHECK(written["denied"] + counted == denials);
  CHECK(written["allowed"] == connections);
}

TEST_CASE("the example's agent task leaves a commit on a volume, and the audit log tells the whole story") {
  const std::string golden = base_golden(), example = source_path("examples/agent-task");
  const DaemonFlags configured({"--config", example + "/forkd.toml"});
  const std::string path =
      cat("PATH=", std::filesystem::path(sibling_program("forkctl")).parent_path().native(), ":", std::getenv("PATH"));
  const std::string output = host_output({"env", path, example + "/run", shared_daemon().socket_path(), golden});
  CHECK_THAT(output, Catch::Contains("49 is composite\n"));
  CHECK_THAT(output, Catch::Contains("agent: Try the square root as a divisor too\nyou: Tell primes"));

  client::Client client = api();
  proto::AuditRequest request;
  (*request.mutable_labels())["agent"] = "example";
  const AuditRecord created = audit_records(client, request).at(0);
  const std::string id = created["sandbox"];
  CHECK(created["snapshot_id"] == client.inspect_snapshot(golden).id());
  CHECK_THAT(created["labels"], Catch::Contains(R"("credential":"GIT_TOKEN")"));
  CHECK_THAT(forkctl({"audit", "--json", "--sandbox", id}), !Catch::Contains("kept-out-of-the-log"));

  std::map<std::string, std::string> statuses;
  for (const AuditRecord& exit : records_of(id, "exit")) statuses[exit["command_line"].substr(0, 9)] = exit["status"];
  CHECK(statuses.size() == records_of(id, "exec").size());
  for (const char* start : {"git clone", "git apply", "make", "make test", "git -c us"}) CHECK(statuses[start] == "0");
  CHECK(statuses["python3 s"] == "143");

  std::set<std::string> reached;
  for (const AuditRecord& record : records_of(id, "egress")) {
    reached.insert(cat(record["decision"], " ", record["destination"].substr(0, record["destination"].find(':'))));
  }
  CHECK(reached ==
        std::set<std::string>{"allowed apt.example.test", "allowed git.example.test", "denied tracker.example.test"});

  const AuditRecords moved = records_of(id, "file");
  REQUIRE(column(moved, "direction") == "in out");
  CHECK(moved[0]["sha256"] == sha256_of(example + "/fix.patch"));
  CHECK_THAT(output, Catch::Contains(moved[1]["sha256"] + "  -\n"));
  CHECK(column(records_of(id, "call"), "call") == "publish_port kill");
  CHECK_THAT(column(records_of(id, "changes"), "created"),
             Catch::Contains(R"("/usr/bin/tcc")") && Catch::Contains(R"("/work/primes/libprimes.so")"));
  CHECK(records_of(id, "ended").at(0).number("written_disk_bytes") > 0);

  AuditRecords leases = records_of("", "lease");
  const std::string volume = records_of(id, "lease").at(0)["volume"];
  std::erase_if(leases, [&](const AuditRecord& lease) { return lease["volume"] != volume; });
  CHECK(column(leases, "action") == "taken released taken released");
  CHECK(column(leases, "mode") == "exclusive exclusive shared shared");
}

}  // namespace
}  // namespace forkd::test
