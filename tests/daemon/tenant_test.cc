#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>

#include "tests/daemon/rig.h"
#include "tests/support/skip.h"

namespace forkd::test {
namespace {

Client connect_as(const Rig& rig, uid_t uid, gid_t gid) {
  struct BackToRoot {
    ~BackToRoot() {
      if (::seteuid(0) != 0 || ::setegid(0) != 0) std::abort();
    }
  } const back;
  check(::setegid(gid), "change group");
  check(::seteuid(uid), "change user");
  return rig.daemon.connect();
}

mode_t mode_of(const std::string& path) {
  return static_cast<mode_t>(std::filesystem::status(path).permissions());
}

}  // namespace

TEST_CASE("A tenant can neither see nor touch another's sandboxes and events") {
  Rig rig;
  Client owner = rig.tenant("owner"), other = rig.tenant("other");
  const uint64_t listener = other.listen_to_events();
  const std::string id = owner.create("probe").id();
  proto::UpdateRequest update;
  update.set_sandbox(id);
  CHECK(other.list_sandboxes().empty());
  CHECK(other.status().sandboxes() == 0);
  CHECK_FAILS(other.inspect(id.substr(0, 1)), not_found, "there is no sandbox");
  CHECK_FAILS(other.run(id, {"ping"}), not_found, "there is no sandbox");
  CHECK_FAILS(other.logs(id), not_found, "there is no sandbox");
  CHECK_FAILS(other.branch(id), not_found, "there is no sandbox");
  CHECK_FAILS(other.commit(id, "copy"), not_found, "there is no sandbox");
  CHECK_FAILS(other.pause(id), not_found, "there is no sandbox");
  CHECK_FAILS(other.resume(id), not_found, "there is no sandbox");
  CHECK_FAILS(other.update(update), not_found, "there is no sandbox");
  CHECK_FAILS(other.remove(id), not_found, "there is no sandbox");
  CHECK(rig.admin().inspect(id).tenant() == "owner");
  owner.remove(id);
  CHECK_FAILS(other.inspect(id), not_found, "there is no sandbox");
  const std::string own = other.create("probe").id();
  CHECK(other.next_event(listener).sandbox().id() == own);
}

TEST_CASE("A tenant's snapshots are private, and shadow public ones for it alone") {
  Rig rig;
  Client owner = rig.tenant("owner"), other = rig.tenant("other");
  const std::string id = owner.commit(owner.create("probe").id(), "probe").id();
  rig.admin().set_pool("owner@probe", 0, 1);
  CHECK(owner.create("probe").snapshot_id() == id);
  CHECK(owner.create("owner@probe").snapshot_id() == id);
  CHECK(other.create("probe").snapshot_id() != id);
  CHECK(other.list_snapshots().size() == 1);
  CHECK(other.list_pools().empty());
  for (const std::string& name : {id, std::string("owner@probe")}) {
    CHECK_FAILS(other.create(name), not_found, name);
    CHECK_FAILS(other.inspect_snapshot(name), not_found, name);
    CHECK_FAILS(other.verify_snapshot(name), not_found, name);
    CHECK_FAILS(other.tag_snapshot(name, "copy"), not_found, name);
    CHECK_FAILS(other.remove_snapshot(name), not_found, name);
  }
  CHECK_FAILS(other.tag_snapshot("probe", "owner@probe"), permission_denied, "another tenant's");
  owner.remove_snapshot("probe");
  CHECK(owner.create("probe").snapshot_id() != id);
}

TEST_CASE("Only an administrator changes what all share") {
  Rig rig({.config = "tenants.operator.admin = true"});
  Client user = rig.tenant("user");
  CHECK_FAILS(user.set_pool("probe", 1), permission_denied, "only an administrator");
  CHECK_FAILS(user.remove_pool("probe"), permission_denied, "only an administrator");
  CHECK_FAILS(user.remove_snapshot("probe"), permission_denied, "only an administrator");
  CHECK_FAILS(user.remove_snapshot(user.inspect_snapshot("probe").id()), permission_denied, "only an administrator");
  CHECK_FAILS(user.collect_garbage(), permission_denied, "only an administrator");
  CHECK_FAILS(user.metrics(), permission_denied, "only an administrator");
  CHECK_FAILS(user.create_key("admin"), permission_denied, "only an administrator");
  CHECK_FAILS(user.list_keys(), permission_denied, "only an administrator");
  CHECK_FAILS(user.remove_key("any"), permission_denied, "only an administrator");
  CHECK(rig.tenant("operator").list_keys().size() == 2);
}

TEST_CASE("Keys are stored hashed, outlive a restart, and stop working once removed") {
  Rig rig;
  const proto::Key key = rig.admin().create_key("acme");
  CHECK(rig.admin().list_keys().at(0).secret().empty());
  CHECK_THAT(read_file(rig.daemon.state_dir() + "/keys"), !Catch::Contains(key.secret().substr(8)));
  rig.start();
  Client client = rig.daemon.connect();
  CHECK_FAILS(client.authenticate(""), permission_denied, "key is wrong");
  CHECK_FAILS(client.authenticate(key.secret() + "x"), permission_denied, "key is wrong");
  CHECK_FAILS(client.status(), permission_denied, "key is wrong");
  client.authenticate(key.secret());
  CHECK(client.status().tenant() == "acme");
  const std::string id = client.create("probe").id();
  const uint64_t listener = client.listen_to_events();
  rig.admin().remove_key(key.id());
  CHECK_FAILS(client.inspect(id), permission_denied, "removed");
  rig.admin().remove(id);
  CHECK_FAILS(client.next_event(listener), permission_denied, "removed");
  CHECK_THAT(rig.daemon.log(), !Catch::Contains(key.secret()));
}

TEST_CASE("The socket is closed to others, until a group's users are let in as tenants") {
  Rig rig;
  CHECK((mode_of(rig.daemon.socket_path()) & (S_IRWXG | S_IRWXO)) == 0);
  CHECK(mode_of(rig.daemon.state_dir()) == S_IRWXU);
  if (::geteuid() != 0) {
    report_skip("only root can connect as another user");
    return;
  }
  constexpr gid_t group = 54320;
  constexpr uid_t named = 54321, unnamed = 54322;
  const std::string folder = std::filesystem::path(rig.daemon.socket_path()).parent_path();
  check(::chmod(folder.c_str(), S_IRWXU | S_IXGRP | S_IXOTH), "open ", folder);
  CHECK_THROWS_WITH(connect_as(rig, named, group), Catch::Contains("denied", Catch::CaseSensitive::No));
  rig.start({.config = cat("socket_group = ", group, "\ntenants.acme.uid = ", named)});
  CHECK(connect_as(rig, named, group).create("probe").tenant() == "acme");
  const proto::Status status = connect_as(rig, unnamed, group).status();
  CHECK(status.tenant() == cat("uid-", unnamed));
  CHECK_FALSE(status.admin());
  CHECK(status.sandboxes() == 0);
  CHECK_THROWS_WITH(connect_as(rig, unnamed, group + 1), Catch::Contains("denied", Catch::CaseSensitive::No));
}

}  // namespace forkd::test
