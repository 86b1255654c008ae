#include <list>

#include "base/packet_socket.h"
#include "base/proc_fields.h"
#include "tests/audit/records.h"
#include "tests/daemon/rig.h"

namespace forkd::test {
namespace {

// Requests that are open together go to different loops.
std::vector<std::string> create_on_each_loop(Client& client, const proto::SandboxOptions& options = {}) {
  std::vector<uint64_t> calls(2 * Rig::loops);
  for (uint64_t& call : calls) call = client.connection().start(create_request(options));
  std::vector<std::string> ids;
  for (const uint64_t call : calls) ids.push_back(outcome(client, call).sandbox().id());
  return ids;
}

struct ListInParts {
  ListInParts(Client& client, const proto::Page& page) {
    proto::Request request;
    *request.mutable_list_sandboxes()->mutable_page() = page;
    const uint64_t call = client.connection().start(request);
    for (proto::Reply part; !part.last();) {
      part = client.connection().receive(call);
      client::throw_if_error(part);
      largest_part_bytes = std::max(largest_part_bytes, part.ByteSizeLong());
      whole.MergeFrom(part.sandboxes());
    }
  }

  proto::SandboxList whole;
  size_t largest_part_bytes = 0;
};

}  // namespace

TEST_CASE("Each loop has a zygote, and any connection reaches the sandboxes of all") {
  Rig rig;
  CHECK(rig.zygotes().size() == Rig::loops);
  const std::vector<std::string> ids = create_on_each_loop(rig.admin());
  std::list<Client> others;
  while (others.size() < Rig::loops) others.push_back(rig.daemon.connect());
  for (Client& client : others) {
    for (const std::string& id : ids) CHECK(client.run(id, {"ping"}).out == "pong\n");
  }

  // A cancel follows its call to the other loop.
  for (const std::string& id : ids) {
    proto::Request cancel;
    cancel.set_id(rig.hang(id));
    cancel.mutable_cancel();
    rig.admin().connection().send(cancel);
    CHECK(last_reply(rig.admin(), cancel.id()).error().code() == proto::Error::CANCELLED);
  }
}

TEST_CASE("The end of a connection removes its sandboxes on every loop, but for those that were kept") {
  Rig rig;
  proto::SandboxOptions tied;
  tied.set_remove_on_disconnect(true);
  std::optional<Client> owner(rig.daemon.connect());
  const std::vector<std::string> ids = create_on_each_loop(*owner, tied);
  proto::Request keep;
  for (size_t index = 0; index < Rig::loops; ++index) keep.mutable_keep()->add_sandboxes(ids[index]);
  outcome(*owner, owner->connection().start(keep));
  // These are cut off on their way.
  for (size_t count = 0; count < ids.size(); ++count) owner->connection().start(create_request(tied));
  owner.reset();

  EVENTUALLY(rig.admin().list_sandboxes().size() == Rig::loops && rig.vms().size() == Rig::loops);
  for (size_t index = 0; index < Rig::loops; ++index) CHECK(rig.answers(ids[index]));
}

TEST_CASE("A long list comes in small parts, and in pages that hold while sandboxes go") {
  Rig rig;
  proto::CreateRequest request = create_request().create();
  request.set_count(12);
  (*request.mutable_options()->mutable_labels())["padding"] = std::string(30 * kib, 'x');
  const std::vector<Sandbox> made = rig.admin().create_many(request);
  const ListInParts all(rig.admin(), {});
  REQUIRE(all.whole.sandboxes_size() == 12);
  CHECK(all.largest_part_bytes < 100 * kib);
  CHECK_FALSE(all.whole.more());

  proto::Page page;
  page.set_limit(5);
  page.set_newest_first(GENERATE(false, true));
  std::vector<std::string> paged;
  for (bool more = true; more;) {
    const proto::SandboxList list = ListInParts(rig.admin(), page).whole;
    more = list.more();
    REQUIRE(list.sandboxes_size() == (more ? 5 : 2));
    for (const Sandbox& sandbox : list.sandboxes()) paged.push_back(sandbox.id());
    page.set_after_id(paged.back());
    page.set_after_created_unix_ns(list.sandboxes().rbegin()->created_unix_ns());
    rig.admin().remove(paged.back());
  }
  if (page.newest_first()) std::ranges::reverse(paged);
  CHECK(std::ranges::equal(paged, all.whole.sandboxes(), {}, {}, &Sandbox::id));
}

TEST_CASE("Pages of snapshots get past names that cannot be read") {
  Rig rig;
  for (const char* name : {"first", "second"}) rig.admin().tag_snapshot("probe", name);
  rig.daemon.stop(SIGTERM);
  for (const char* name : {"first", "second"}) {
    replace_file(cat(rig.daemon.state_dir(), "/snapshots/refs/", name, ":latest.name"), "damaged");
  }
  rig.start();

  proto::Request request;
  proto::Page& page = *request.mutable_list_snapshots()->mutable_page();
  page.set_limit(1);
  for (const std::string name : {"first", "second", "probe"}) {
    const proto::SnapshotList list = outcome(rig.admin(), rig.admin().connection().start(request)).snapshots();
    REQUIRE(list.snapshots(0).names(0) == name + ":latest");
    CHECK(list.more() == (name != "probe"));
    page.set_after_created_unix_ns(list.snapshots(0).created_unix_ns());
    page.set_after_id(list.snapshots(0).id());
  }
}

TEST_CASE("Neither the daemon nor a VMM has to grow its table of descriptors while its threads run") {
  Rig rig({.wrapper = {"prlimit", "--nofile=4096:4096"}});
  const auto table_size = [](auto pid) { return proc_field(read_file(cat("/proc/", pid, "/status")), "FDSize"); };
  CHECK(table_size(rig.daemon.pid()) >= 4096);
  CHECK(table_size(rig.admin().create("probe").vmm_pid()) > max_descriptors_per_packet);
}

TEST_CASE("Changes to pools and ports, and garbage collections, leave audit records") {
  Rig rig;
  const std::string id = rig.create();
  rig.admin().set_pool("probe", 1, 2);
  rig.admin().remove_pool("probe");
  rig.admin().collect_garbage();
  rig.admin().publish_port(id, 80);
  rig.admin().unpublish_port(id, 80);
  CHECK(column(audit_records(rig.admin(), id), "kind") == "created call call");

  proto::AuditRequest calls;
  calls.add_kinds("call");
  const AuditRecords records = audit_records(rig.admin(), calls);
  REQUIRE_THAT(column(records, "call"),
               Catch::EndsWith("set_pool remove_pool collect_garbage publish_port unpublish_port"));
  const AuditRecord& set_pool = records.at(records.size() - 5);
  CHECK(cat(set_pool["snapshot"], " ", set_pool["min"], " ", set_pool["max"]) == "probe 1 2");
}

}  // namespace forkd::test
