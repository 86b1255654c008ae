#include <fcntl.h>

#include <filesystem>

#include "client/snapshot_transfer.h"
#include "snapshot/transfer/bundle.h"
#include "tests/snapshot/contents.h"
#include "tests/transfer/two_hosts.h"

namespace forkd::test {
namespace {

using Catch::Contains;

proto::ImportSnapshotRequest import_as(const std::string& name) {
  proto::ImportSnapshotRequest request;
  request.set_name(name);
  return request;
}

std::string bundle_of(Client& client, const std::string& name) {
  return client::SnapshotExport(client, name).bundle();
}

std::string as_tenant(TwoHosts& hosts, const std::string& tenant) {
  return cat("export FORKD_API_KEY=", hosts.second.create_key(tenant).secret(), "; ");
}

}  // namespace

TEST_CASE("An export runs on a second daemon, from a file or a pipe, compressed or not") {
  TwoHosts hosts;
  const std::string sum = hosts.first.publish("base:1", 3 * pages_per_mib, 1);
  CHECK_THAT(hosts.succeeds("one export base:1 'a é.tar'; two import 'a é.tar'"), Contains("memory layer"));
  CHECK(hosts.checksum_on_second("base:1", 3 * pages_per_mib) == sum);
  const std::string id = hosts.second.inspect_snapshot("base:1").id();
  CHECK(id != hosts.first.admin().inspect_snapshot("base:1").id());
  hosts.succeeds("two export base:1 - | cmp - 'a é.tar'; two verify base:1");
  CHECK(hosts.succeeds("one export -q base:1 - | two import -q - again") == id + "\n");

  for (const char* script :
       {"one export base:1 - | two import -", "zstd <a*.tar | two import -", "gzip -1 <a*.tar >b.tgz; two import b.tgz",
        "mkdir x; tar -C x -xf a*.tar; tar -C x --sort=name -cf c.tar .; two import c.tar"}) {
    for (const Sandbox& sandbox : hosts.second.list_sandboxes()) hosts.second.remove(sandbox.id());
    hosts.second.remove_snapshot(hosts.second.inspect_snapshot("base:1").id());
    hosts.require_second_empty();
    hosts.succeeds(script);
    CHECK(hosts.checksum_on_second("base:1", 3 * pages_per_mib) == sum);
  }
  CHECK_THAT(hosts.fails("two import - < <(cat c.tar)"), Contains("import it from a file"));
}

TEST_CASE("A file that is cut short, changed or something else publishes nothing, and no file is left half-written") {
  TwoHosts hosts;
  hosts.first.publish("base", 3 * pages_per_mib, 1);
  hosts.succeeds("one export base base.tar; echo text >text; : >empty; tar cf other.tar text");
  for (const char* size : {"1100", "20K", "2M"}) {
    CHECK_THAT(hosts.fails(cat("head -c ", size, " base.tar >cut.tar; two import cut.tar")), Contains("cut short"));
    CHECK_THAT(hosts.fails("two import - < <(cat cut.tar)"), Contains("cut short"));
  }
  for (const char* file : {"text", "empty", "other.tar"}) {
    CHECK_THAT(hosts.fails(cat("two import ", file)), Contains("is not a file that `forkctl snapshot export` wrote"));
  }
  CHECK_THAT(hosts.fails("two import missing.tar"), Contains("missing.tar"));
  CHECK_THAT(hosts.fails("two import base.tar 'no name'"), Contains("cannot name a snapshot"));
  CHECK_THAT(hosts.fails(R"(sed 's/ref.name":"base"/ref.name":"a@se"/' base.tar >named.tar; two import named.tar)"),
             Contains("give a NAME"));
  flip_byte(hosts.home / "base.tar", 2 * mib);
  CHECK_THAT(hosts.fails("two import base.tar"), Contains("has changed"));
  hosts.require_second_empty();

  // Whoever reads a pipe must not take what came for a whole archive, if the damage comes half-way.
  const Fd output = open_file(hosts.home / "piped", O_WRONLY | O_CREAT | O_APPEND);
  Child piped =
      hosts.start("mkfifo go; one export base - | { dd bs=1 count=1; touch begun; cat go -; } >cut.tar", output.get());
  EVENTUALLY(std::filesystem::exists(hosts.home / "begun"));
  hosts.first.damage(hosts.first.admin().inspect_snapshot("base").id());
  hosts.succeeds(": >go");
  CHECK(piped.wait() == 125);
  CHECK_THAT(read_file(hosts.home / "piped"), Contains("snapshot verify"));
  CHECK_THAT(hosts.fails("two import cut.tar"), Contains("cut short"));
  CHECK_THAT(hosts.fails("mkdir out; echo old >out/kept; one export base out/kept"), Contains("is damaged"));
  CHECK_THAT(hosts.fails("one export missing out/new"), Contains("there is no snapshot"));
  // The limit on a file's size ends it with a signal.
  hosts.first.publish("large", 3 * pages_per_mib, 2);
  hosts.succeeds("! (ulimit -c 0 -f 1024; one export large out/kept)");
  CHECK(hosts.succeeds("ls -A out; cat out/kept") == "kept\nold\n");
}

TEST_CASE("A file that is cut short or changed is refused even by a daemon that has its layers") {
  TwoHosts hosts;
  hosts.first.publish("base", 3 * pages_per_mib, 1);
  hosts.succeeds("one export base base.tar; head -c 2M base.tar >cut.tar; one import base.tar whole");
  CHECK_THAT(hosts.fails("one import cut.tar copy"), Contains("cut short"));
  CHECK_THAT(hosts.fails("one import - copy < <(cat cut.tar)"), Contains("cut short"));
  flip_byte(hosts.home / "base.tar", 2 * mib);
  CHECK_THAT(hosts.fails("one import base.tar copy"), Contains("has changed"));
  CHECK_FAILS(hosts.first.admin().inspect_snapshot("copy"), not_found, "copy");
}

TEST_CASE("The name that a file suggests replaces or hides no other snapshot") {
  TwoHosts hosts;
  hosts.succeeds("one export probe old.tar; two import old.tar");
  const std::string id = hosts.second.inspect_snapshot("probe").id();
  CHECK(hosts.succeeds("two import -q old.tar") == id + "\n");
  const std::string sum = hosts.first.publish("probe", pages_per_mib, 1);
  hosts.succeeds("one export probe new.tar");

  for (const std::string& script : {cat("two import new.tar"), cat("two import --disk-only old.tar"),
                                    as_tenant(hosts, "acme") + "two import new.tar"}) {
    CHECK_THAT(hosts.fails(script), Contains("probe, which is taken; give another NAME") && !Contains("fetched"));
  }
  CHECK(hosts.second.list_snapshots().size() == 1);
  CHECK(hosts.second.inspect_snapshot("probe").id() == id);
  hosts.succeeds("two import new.tar probe");
  CHECK(hosts.checksum_on_second("probe", pages_per_mib) == sum);
}

TEST_CASE("An import mends a damaged snapshot") {
  TwoHosts hosts;
  const std::string sum = hosts.first.publish("base", pages_per_mib, 1);
  hosts.succeeds("one export base base.tar");
  hosts.first.damage(hosts.first.admin().inspect_snapshot("base").id());
  CHECK(mib_moved(hosts.succeeds("one import base.tar base; one verify base")) == 1);
  CHECK(hosts.first.checksum(hosts.first.create("base"), 0, pages_per_mib) == sum);
}

TEST_CASE("A snapshot that needs another CPU is refused before its data, and its disk can still be had") {
  TwoHosts hosts;
  proto::Bundle bundle = transfer::parse_bundle(bundle_of(hosts.first.admin(), "probe"));
  for (auto& leaf :
       *bundle.mutable_snapshot()->mutable_description()->mutable_shape()->mutable_cpu()->mutable_cpuid()) {
    // Reserved on every CPU.
    if (leaf.function() == 1) leaf.set_ecx(leaf.ecx() | (1U << 16));
  }
  CHECK_FAILS(client::SnapshotImport(hosts.second, import_as("new"), bundle.SerializeAsString()), unsupported,
              "lacks CPUID 1:ECX bit 16; repeat this with --disk-only");

  // Made on a CPU that does not exist.
  const std::string app = hosts.serve_registry() + "/app";
  hosts.succeeds("skopeo copy --dest-tls-verify=false oci-archive:$TESTS/fixtures/v1.tar docker://" + app);
  CHECK_THAT(hosts.fails("two pull " + app),
             Contains("made on a FixtureCPU00 CPU") && Contains("snapshot rebake app:latest") && !Contains("fetched"));
  hosts.require_second_empty();
  CHECK_THAT(hosts.succeeds("two pull --disk-only " + app), Contains("disk layer") && !Contains("memory"));
  const proto::Snapshot disk = hosts.second.inspect_snapshot("app");
  CHECK(disk.disk_only());
  CHECK(disk.source() == "a fixture");
  CHECK(disk.memory_bytes() == 128 * mib);
  CHECK_FAILS(hosts.second.create("app"), unsupported, "only a disk");
  CHECK_THAT(hosts.fails("two pull " + app), Contains("cannot run here"));
  CHECK(hosts.succeeds("two import -q --disk-only $TESTS/fixtures/v1.tar") == disk.id() + "\n");
  CHECK(hosts.second.inspect_snapshot("fixture").id() == disk.id());
  hosts.succeeds("two export app - | one import - disk; one verify disk");
}

TEST_CASE("A child's disk alone is imported from a pipe, in either format") {
  TwoHosts hosts;
  hosts.succeeds("cat $TESTS/fixtures/v1.tar | two import --disk-only - old; two verify old");
  hosts.first.publish("child", pages_per_mib, 1);
  hosts.succeeds("one export child - | two import --disk-only - new; two verify new");
  CHECK(hosts.second.inspect_snapshot("old").disk_only());
  CHECK(hosts.second.inspect_snapshot("new").disk_only());
}

TEST_CASE("Only its owner or an administrator exports a snapshot") {
  Rig rig;
  Client tenant = rig.tenant("acme");
  CHECK_FAILS(bundle_of(tenant, "probe"), permission_denied, "export or push a public snapshot");
  CHECK_FAILS(bundle_of(tenant, tenant.tag_snapshot("probe", "alias").id()), permission_denied, "administrator");
  CHECK_FAILS(bundle_of(tenant, "alias"), permission_denied, "administrator");
  tenant.commit(tenant.create("probe").id(), "mine");
  CHECK(bundle_of(tenant, "mine") == bundle_of(rig.admin(), "acme@mine"));
}

TEST_CASE("A disk that is pulled alone is rebaked and runs, and nothing imported enters the build cache") {
  TwoHosts hosts;
  const std::string app = hosts.serve_registry() + "/app";
  hosts.succeeds(cat("one push probe ", app, "; two pull --disk-only ", app, " app:disk; two rebake app:disk app"));
  CHECK(hosts.second.run(hosts.second.create("app").id(), {"ping"}).out == "pong\n");
  CHECK_THAT(hosts.fails(cat("two pull ", app, " admin@build-cache:key")), Contains("belongs to the build cache"));
}

TEST_CASE("A tenant gets no use of another's layers, and stays within its quota") {
  TwoHosts hosts("tenants.frugal.disk = \"3M\"");
  hosts.first.publish("small", 2 * pages_per_mib, 1);
  hosts.first.publish("other", 2 * pages_per_mib, 2);
  hosts.succeeds("one export small small.tar; one export other other.tar");
  const std::string owner = as_tenant(hosts, "owner"), frugal = as_tenant(hosts, "frugal");
  hosts.succeeds(owner + "two import small.tar");
  CHECK_THAT(hosts.fails(frugal + "two export owner@small -"), Contains("there is no snapshot"));
  CHECK_THAT(hosts.fails(frugal + "two import small.tar owner@small"), Contains("another tenant's"));

  // Knowing every digest is not enough.
  Client client = hosts.second_daemon.connect();
  client.authenticate(hosts.second.create_key("frugal").secret());
  const std::string bundle = bundle_of(hosts.second, "owner@small");
  {
    client::SnapshotImport guess(client, import_as("guess"), bundle);
    CHECK(guess.missing().size() == transfer::list_blobs(transfer::parse_bundle(bundle)).size());
    // Room that is promised to one import is not there for the next.
    CHECK_THAT(hosts.fails(frugal + "two import other.tar"), Contains("are left for you"));
    CHECK_FAILS(guess.finish(), invalid_argument, "the data ended");
  }
  // Nor does a public name reach a tenant's data.
  CHECK(client::SnapshotImport(hosts.second, import_as("public"), bundle).missing().size() >= 4);

  CHECK(mib_moved(hosts.succeeds(frugal + "two import small.tar")) == 2);
  CHECK(client.inspect_snapshot("small").id() != hosts.second.inspect_snapshot("owner@small").id());
  CHECK_THAT(hosts.fails(frugal + "two import other.tar"), Contains("are left for you") && !Contains("fetched"));
  hosts.succeeds("two import other.tar");
  CHECK_THAT(hosts.succeeds(frugal + "two import other.tar"), Contains("after fetching 0 B"));
}

TEST_CASE("An import stays out of the host's disk reserve") {
  TwoHosts hosts("limits.disk_reserve = \"1000T\"");
  CHECK_THAT(hosts.fails("one export probe probe.tar; two import probe.tar"), Contains("of disk left"));
  hosts.require_second_empty();
}

TEST_CASE("The daemon checks what a client sends in a transfer") {
  Rig rig;
  Client& admin = rig.admin();
  proto::Bundle bundle = transfer::parse_bundle(bundle_of(admin, "probe"));
  {
    client::SnapshotExport call(admin, "probe");
    CHECK_FAILS(call.read("sha256:" + std::string(64, '0'), 0), not_found, "no such blob");
  }
  {
    client::SnapshotExport call(admin, "probe");
    CHECK_FAILS(call.read(bundle.snapshot().disk().index().digest(), UINT64_MAX), invalid_argument, "has only");
  }
  CHECK_FAILS(client::SnapshotImport(admin, import_as("new"), "text"), damaged, "does not parse");
  bundle.mutable_snapshot()->mutable_description()->mutable_shape()->set_vcpus(1000);
  CHECK_FAILS(client::SnapshotImport(admin, import_as("new"), bundle.SerializeAsString()), invalid_argument, "vCPUs");

  Client tenant = rig.tenant("busy");
  tenant.commit(tenant.create("probe").id(), "mine");
  std::list<client::SnapshotExport> open;
  while (open.size() < 8) open.emplace_back(tenant, "mine");
  CHECK_FAILS(client::SnapshotExport(tenant, "mine"), exhausted, "under way already");
  CHECK(admin.list_snapshots().size() == 2);
}

}  // namespace forkd::test
