#include "forkd/fleet/gateway/routes.h"

#include "forkd/fleet/gateway/locator.h"
#include "forkd/fleet/gateway/name_lock.h"
#include "forkd/fleet/gateway/placer.h"
#include "forkd/fleet/gateway/surveys.h"
#include "forkd/fleet/node_tag.h"
#include "forkd/fleet/placement.h"
#include "forkd/relay/command_relay.h"
#include "forkd/rpc/named_sandbox.h"
#include "snapshot/store/snapshot_name.h"

namespace forkd::fleet {
namespace {

using proto::Request;

// The sandbox to whose node the request goes.
const std::string* sandbox_to_follow(const Request& request) {
  // A shorter prefix does not tell the node.
  if (request.has_audit() && request.audit().sandbox().size() < node_tag_length) return nullptr;
  return daemon::sandbox_named_by(
      request,
      {Request::kExec, Request::kAttach, Request::kListCommands, Request::kKill, Request::kSteer, Request::kFiles,
       Request::kConnectPort, Request::kInspect, Request::kLogs, Request::kUpdate, Request::kPause, Request::kResume,
       Request::kRemove, Request::kCommit, Request::kBranch, Request::kTokens, Request::kAudit});
}

const std::string* snapshot_named_by(const Request& request) {
  switch (request.body_case()) {
    case Request::kInspectSnapshot:
      return &request.inspect_snapshot().name();
    case Request::kTagSnapshot:
      return &request.tag_snapshot().snapshot();
    case Request::kRollbackSnapshot:
      return &request.rollback_snapshot().name();
    case Request::kExportSnapshot:
      return &request.export_snapshot().snapshot();
    case Request::kBoot:
      return request.boot().snapshot().empty() ? nullptr : &request.boot().snapshot();
    default:
      return nullptr;
  }
}

bool concerns_every_node(const Request& request) {
  return request.has_list_sandboxes() || request.has_list_snapshots() || request.has_list_pools() ||
         request.has_list_volumes() || request.has_set_pool() || request.has_remove_pool() ||
         request.has_remove_snapshot() || request.has_verify_snapshot() || request.has_collect_garbage();
}

Task<proto::Reply> add_volume(Session& session, daemon::CallPtr call, Request request) {
  const std::string name =
      request.has_create_volume() ? request.create_volume().name() : request.import_volume().name();
  const proto::Status identity = co_await session.known_identity();
  // Before the lock, which would hold up that tenant.
  if (!identity.admin() && !full_volume_name(identity.tenant(), name).starts_with(identity.tenant() + "@")) {
    fail(ErrorCode::permission_denied, "only an administrator can make a volume for another tenant");
  }
  NameLock lock(session.members(), unique_volume(identity.tenant(), name));
  co_await lock.acquire(*call);
  const VolumeSearch search = co_await search_volume(session, name);
  // That node then says that it exists.
  if (search.holder) co_return co_await session.relay(std::move(call), search.holder, std::move(request));
  lock.require_unused(search.answered, "a volume of that name");

  std::vector<NodePtr> nodes = taking_work(search.answered);
  order_by_key(nodes, volume_family(identity.tenant(), name));
  co_await lock.assign_to(nodes.front());
  proto::Reply reply = co_await session.relay(std::move(call), nodes.front(), std::move(request));
  if (reply.has_error()) co_await lock.take_back_from(nodes.front());
  co_return reply;
}

Task<NodePtr> node_for(Session& session, const Request& request) {
  if (const std::string* sandbox = sandbox_to_follow(request)) co_return session.members().node_of(*sandbox);
  if (!request.boot().options().volumes().empty()) {
    co_return co_await require_volume(session, request.boot().options().volumes(0).name());
  }
  if (const std::string* name = snapshot_named_by(request)) {
    if (session.home && snapshot::is_snapshot_id(*name)) co_return session.home;
    const std::vector<NodePtr> nodes = co_await nodes_with_snapshot(session, *name);
    if (nodes.empty()) snapshot::fail_no_such_snapshot(*name);
    co_return nodes.front();
  }
  switch (request.body_case()) {
    case Request::kBoot:
    case Request::kImportSnapshot:
      co_return session.home&& session.home->takes_work() ? session.home : least_busy(session.members().up());
    case Request::kRemoveVolume:
      co_return co_await require_volume(session, request.remove_volume().name());
    case Request::kExportVolume:
      co_return co_await require_volume(session, request.export_volume().name());
    case Request::kListKeys:
      co_return session.members().up().front();
    case Request::kCreateKey:
    case Request::kRemoveKey:
      fail(ErrorCode::unsupported, "a fleet's keys are in its nodes' configuration; see docs/fleet.md");
    case Request::kMetrics:
      fail(ErrorCode::unsupported, "a gateway has no metrics: scrape each node's");
    case Request::kPublishPort:
    case Request::kUnpublishPort:
      fail(ErrorCode::unsupported, "a port would be published on its node; reach it through the API or HTTP instead");
    default:
      fail(ErrorCode::unsupported, "the gateway of forkd " FORKD_VERSION " does not know this request");
  }
}

// A new name is to work at once, and not only from the node's next report.
void note_names(Node& node, const proto::Snapshot& snapshot) {
  for (const std::string& name : snapshot.names())
    (*node.report.mutable_snapshots())[name] = snapshot.created_unix_ns();
}

// The command goes out only once the sandbox has its node. A node that is lost during placement may have done what it
// was asked, and the next one must not run the command again.
Task<proto::Reply> run_job(Session& session, daemon::CallPtr call, proto::CreateRequest create) {
  daemon::check_job(create);
  Request exec;
  exec.mutable_exec()->mutable_command()->Swap(create.mutable_command());
  create.clear_command();
  proto::Reply made = co_await place(session, *call, std::move(create));
  if (made.has_error()) co_return made;
  call->throw_if_ended();
  exec.mutable_exec()->set_sandbox(made.sandbox().id());
  made.clear_last();
  call->send(std::move(made));
  const NodePtr node = session.members().node_of(exec.exec().sandbox());
  co_return co_await session.relay(std::move(call), node, std::move(exec));
}

}  // namespace

Task<proto::Reply> route(Session& session, daemon::CallPtr call, Request request) {
  if (request.has_authenticate()) {
    co_await session.identity();
    proto::Reply reply;
    reply.mutable_done();
    co_return reply;
  }
  if (session.home && !session.home->up) session.home.reset();
  if (request.has_status()) co_return co_await fleet_status(session);
  if (request.create().has_command()) co_return co_await run_job(session, std::move(call), request.create());
  if (request.has_create()) co_return co_await place(session, *call, request.create());
  if (request.has_create_volume() || request.has_import_volume()) {
    co_return co_await add_volume(session, std::move(call), std::move(request));
  }
  if (concerns_every_node(request)) co_return co_await ask_every_node(session, std::move(request));
  if (request.has_audit() && sandbox_to_follow(request) == nullptr) {
    co_return co_await read_each_audit_log(session, std::move(call), std::move(request));
  }
  const NodePtr node = co_await node_for(session, request);
  if (request.has_boot()) session.home = taking_work({node}).front();
  proto::Reply last = co_await session.relay(std::move(call), node, std::move(request));
  if (last.has_snapshot()) note_names(*node, last.snapshot());
  co_return last;
}

}  // namespace forkd::fleet
