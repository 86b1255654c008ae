#include <arpa/inet.h>
#include <fcntl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <filesystem>

#include "base/install_paths.h"
#include "client/snapshot_history.h"
#include "snapshot/store/snapshot_writer.h"
#include "tests/daemon/rig.h"

namespace forkd::test {
namespace {

// The whole response of the rig's metrics server.
std::string http_get(const Rig& rig, const std::string& path) {
  const std::string log = rig.daemon.log(), label = "127.0.0.1, port ";
  const auto port = static_cast<uint16_t>(std::stoi(log.substr(log.rfind(label) + label.size())));
  const sockaddr_in address{.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
  const Fd socket(check(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), "make a socket"));
  check(::connect(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address), "connect");
  write_all(socket.get(), bytes_of(cat("GET ", path, " HTTP/1.1\r\nHost: localhost\r\n\r\n")), "the request");
  std::string response(mib, '\0');
  response.resize(read_fully(socket.get(), std::as_writable_bytes(std::span(response)), "the response"));
  return response;
}

std::string forkctl(const Rig& rig, std::vector<std::string> arguments) {
  ProgramResult result = rig.forkctl(std::move(arguments));
  CAPTURE(result.output);
  REQUIRE(result.status == 0);
  return std::move(result.output);
}

}  // namespace

TEST_CASE("/metrics counts what happened, and passes promtool") {
  Rig rig({.config = "limits.sandboxes = 2", .flags = {"--metrics", "0"}});
  rig.admin().pause(rig.create());
  rig.create();
  rig.admin().set_pool("probe", 1);
  EVENTUALLY(rig.admin().status().parked() == 1);
  rig.create();
  CHECK_REFUSED(rig.create(), "sandboxes");

  CHECK_THAT(http_get(rig, "/other"), Catch::StartsWith("HTTP/1.1 404"));
  const std::string response = http_get(rig, "/metrics");
  REQUIRE_THAT(response, Catch::StartsWith("HTTP/1.1 200"));
  for (const char* line : {R"(create_seconds_count{tier="claim"} 1)", R"(pool_requests_total{result="hit"} 1)",
                           R"(refusals_total{resource="sandboxes"} 1)", R"(sandboxes{state="running"} 2)",
                           R"(sandboxes{state="paused"} 1)"}) {
    CHECK_THAT(response, Catch::Contains(cat("\nforkd_", line, "\n")));
  }
  INFO("tools/setup/fetch-promtool provides promtool");
  const ProgramResult verdict =
      run_program({sibling_program("promtool"), "check", "metrics"}, response.substr(response.find("\r\n\r\n") + 4));
  CHECK(verdict.output == "");
  CHECK(verdict.status == 0);
}

TEST_CASE("/health says that the daemon answers, and its port says nothing else") {
  const Rig rig({.flags = {"--health", "0"}});
  CHECK_THAT(http_get(rig, "/health"), Catch::StartsWith("HTTP/1.1 200") && Catch::EndsWith("\r\n\r\nok\n"));
  CHECK_THAT(http_get(rig, "/metrics"), Catch::StartsWith("HTTP/1.1 404"));
  std::filesystem::rename(rig.daemon.socket_path(), rig.daemon.socket_path() + ".away");
  CHECK_THAT(http_get(rig, "/health"),
             Catch::StartsWith("HTTP/1.1 503") && Catch::EndsWith("\r\n\r\nThe daemon does not answer.\n"));
  std::filesystem::rename(rig.daemon.socket_path() + ".away", rig.daemon.socket_path());
}

TEST_CASE("A mistake in the configuration is reported with its line and key") {
  const auto [text, complaint] = GENERATE(table<std::string, std::string>({
      {"shells = 2\nshels = 3", "line 2, key shels: there is no such key"},
      {"[limits]\r\n\r\nmemory = 'lots'\r\n", "line 3, key limits.memory"},
      {"[limits]\nsandboxes = -1", "line 2, key limits.sandboxes"},
      {"[limit]\nqueue = 1", "line 2, key limit.queue: there is no such table"},
      {"[tenants.a]\nuid = 7\n[tenants.b]\nuid = 7", "line 4, key tenants.b.uid"},
      {"[tenants.a]\nsharing_group = '@b'", "line 2, key tenants.a.sharing_group"},
      {"pools.automatic_idle = '2d'", "line 1, key pools.automatic_idle"},
      {"on_stop = ['keep']", "line 1, key on_stop"},
      {"\ncache_budget = 4G", "line 2"},
  }));
  const TempDir folder;
  replace_file(folder / "forkd.toml", text);
  const ProgramResult result = run_program({sibling_program("forkd"), "--config", folder / "forkd.toml", "--host",
                                            "kvm", "--state-dir", folder / "state", "--socket", folder / "socket"});
  CHECK(result.status == 1);
  CHECK_THAT(result.output, Catch::Contains(complaint));
}

TEST_CASE("A configuration may come from Windows, and spell sizes in several ways") {
  const std::string size = GENERATE("'512m'", "'0.5G'", "'512 MiB'", "536870912");
  const TempDir folder;
  replace_file(folder / "forkd.toml", cat("\xef\xbb\xbf", "[limits]\r\nmemory = ", size, "  # half\r\n"));
  bench::OwnDaemon daemon;
  daemon.start({"--config", folder / "forkd.toml"});
  CHECK(daemon.connect().status().headroom_bytes() == 512 * mib);
}

TEST_CASE("forkctl's top, update, events and key work against the daemon") {
  Rig rig;
  const std::string id = rig.create();
  CHECK_THAT(forkctl(rig, {"top", "--once"}), Catch::Contains(id));
  forkctl(rig, {"update", id, "--ttl", "1h", "--label", "team=red"});
  CHECK(rig.admin().list_sandboxes({{"team", "red"}}).at(0).expires_unix_ns() > 0);

  const Fd output = open_file(rig.scratch / "events", O_WRONLY | O_CREAT);
  const Child events({sibling_program("forkctl"), "--socket", rig.daemon.socket_path(), "events"},
                     {.descriptors = {{output.get(), STDOUT_FILENO}}});
  proto::UpdateRequest update;
  update.set_sandbox(id);
  EVENTUALLY(rig.admin().update(update), read_file(rig.scratch / "events").find(id) != std::string::npos);

  const std::string created = forkctl(rig, {"key", "create", "acme"});
  const std::string secret = created.substr(created.find("forkd_"));
  Client client = rig.daemon.connect();
  client.authenticate(secret.substr(0, secret.find('\n')));
  CHECK_THAT(forkctl(rig, {"key", "ls"}), Catch::Contains("acme"));
  forkctl(rig, {"key", "rm", rig.admin().list_keys().at(0).id()});
  CHECK_FAILS(client.status(), permission_denied, "removed");
}

TEST_CASE("A list that is longer than a frame arrives whole") {
  Rig rig;
  // Longer than a client could make it, so that a few snapshots do for thousands.
  proto::SnapshotDescription description;
  description.set_source(std::string(mib, 's'));
  description.set_disk_bytes(mib);
  constexpr size_t snapshots = 8, sandboxes = 140;
  rig.daemon.stop(SIGTERM);
  {
    snapshot::Store store(rig.daemon.state_dir());
    for (size_t number = 0; number < snapshots; ++number) {
      store.tag(snapshot::SnapshotWriter(store, nullptr).finish(description), cat("long:", number));
    }
  }
  rig.start();
  CHECK(rig.admin().list_snapshots().size() == snapshots + 1);
  CHECK(client::list_all_snapshots(rig.admin().connection()).size() == snapshots + 1);

  proto::CreateRequest request;
  request.set_snapshot("probe");
  request.set_count(sandboxes);
  (*request.mutable_options()->mutable_labels())["bulk"] = std::string(31 * kib, 'x');
  CHECK(rig.admin().create_many(request).size() == sandboxes);
  CHECK(rig.admin().list_sandboxes().size() == sandboxes);
}

}  // namespace forkd::test
