#include "forkd/api/api.h"

#include "forkd/api/volume_calls.h"
#include "forkd/fleet/node/reporter.h"
#include "forkd/relay/command_relay.h"
#include "forkd/relay/file_relay.h"
#include "forkd/rpc/list_parts.h"
#include "forkd/rpc/page.h"
#include "forkd/sandbox/recovery.h"
#include "forkd/sandbox/shutdown.h"
#include "pool/start_trace.h"

namespace forkd::daemon {
namespace {

constexpr size_t max_calls_per_tenant = 4 * Connection::max_open_calls;

proto::Reply describe_all(const std::vector<SandboxPtr>& sandboxes) {
  proto::Reply reply;
  proto::SandboxList& list = *reply.mutable_sandboxes();
  for (const SandboxPtr& sandbox : sandboxes) *list.add_sandboxes() = sandbox->description;
  return reply;
}

proto::Reply describe(const SandboxPtr& sandbox) {
  proto::Reply reply;
  *reply.mutable_sandbox() = sandbox->description;
  return reply;
}

}  // namespace

Api::Api(Host& host) : host_(host) {
  recover_sandboxes(host_, table_, lifecycle_);
  table_.observe([this](proto::Event::Kind kind, const SandboxPtr& sandbox) {
    host_.metrics.note_event(kind, sandbox->description.cause());
  });
}

void Api::disconnected(uint64_t connection_number) {
  host_.drafts.release(connection_number);
  for (const SandboxPtr& sandbox : table_.owned_by(connection_number)) {
    spawn(host_.executor, lifecycle_.remove(sandbox, proto::Sandbox::DISCONNECT, "its client disconnected"));
  }
}

void Api::report_to(fleet::SharedNodeState node_state) {
  spawn(host_.executor, fleet::write_reports(host_, table_, std::move(node_state)));
}

Task<bool> Api::wind_down(OnStop on_stop) {
  stopping_ = true;
  creator_.close();
  host_.pools.stop();
  const size_t left_running = co_await put_sandboxes_away(table_, lifecycle_, on_stop);
  // Their records say how far they got.
  for (const CallPtr& call : std::set(open_calls_)) call->finish(Error(ErrorCode::unavailable, "the daemon stopped"));
  co_await audit_.close();
  co_return left_running == 0;
}

Tenant& Api::identify(const Peer& peer, const proto::Request& request) {
  if (peer.scope) peer.scope->require(request);
  if (!peer.scope || peer.scope->reach != Scope::Reach::public_ports) return host_.tenants.identify(peer);
  // By the whole ID, which only those know who were told it.
  const auto found = table_.living().find(peer.scope->sandbox);
  if (found == table_.living().end() || !found->second->options.public_ports()) {
    fail(ErrorCode::permission_denied, "no sandbox of that ID has public ports: send its token or an API key");
  }
  return found->second->tenant;
}

Task<> Api::serve(CallPtr call, proto::Request request) {
  if (stopping_) fail(ErrorCode::unavailable, "the daemon is stopping");
  Tenant& caller = identify(call->peer(), request);
  // A connection's limit does not cover calls that were cancelled and still wait for their turn.
  const OnExit count_out([&caller] { --caller.calls; });
  if (++caller.calls > max_calls_per_tenant && !caller.admin) {
    fail(ErrorCode::exhausted, "tenant ", caller.name, " has ", max_calls_per_tenant, " calls under way already");
  }
  if (call->peer().scope && request.has_status()) {
    // A token's holder learns nothing of the host.
    proto::Reply reply;
    reply.mutable_status()->set_tenant(caller.name);
    co_return call->finish(std::move(reply));
  }
  network_.check_allowlist(caller, request);
  if (!request.has_exec() && !request.has_attach()) open_calls_.insert(call);
  const OnExit forget([this, &call] { open_calls_.erase(call); });
  const CallKind kind = kind_of(request);
  co_await audit_.admit(*call, caller, request, kind);
  if (kind.access.least == Access::Least::administrator) caller.require_admin(kind.access.action);
  if (request.create().has_command()) {
    co_await serve_job(call, caller, request.create());
  } else if (request.has_create()) {
    if (puller_.has_registries()) co_await puller_.ensure(caller, request.create().snapshot());
    const Creator::Answer answer = [&](const std::vector<SandboxPtr>& made) {
      finish_in_parts(*call, request.create().count() == 0 ? describe(made.front()) : describe_all(made));
    };
    co_await creator_.create(*call, caller, request.create(), answer);
  } else if (request.has_exec()) {
    const SandboxPtr sandbox = table_.find(caller, request.exec().sandbox());
    const auto vm = co_await lifecycle_.use(*call, sandbox);
    proto::Command command = sandbox->complete(request.exec().command());
    audit_.follow_command(*call, caller, *sandbox, command);
    const auto relay = start_command(host_.executor, call, vm, std::move(command));
    co_await relay->pass_input();
  } else if (request.has_list_commands() || request.has_attach() || request.has_steer() || request.has_kill()) {
    const SandboxPtr sandbox = table_.find(caller, *kind.subject.sandbox);
    const auto vm = co_await lifecycle_.use(*call, sandbox);
    co_await relay_detached_call(call, vm, request);
  } else if (request.has_files()) {
    const SandboxPtr sandbox = table_.find(caller, request.files().sandbox());
    const auto vm = co_await lifecycle_.use(*call, sandbox);
    const std::string default_user = sandbox->complete({}).user();
    co_await relay_files(call, vm, request.files(), default_user);
  } else if (network::Service::serves(request)) {
    co_await network_.serve(call, caller, request);
  } else if (volumes::is_volume_call(request)) {
    co_await volumes::serve_volume_call(host_, table_, *call, caller, request);
  } else if (request.has_audit()) {
    co_await audit_.serve(call, caller, request.audit());
  } else if (request.has_export_snapshot() || request.has_import_snapshot()) {
    co_await transfers_.serve(*call, caller, request);
  } else if (request.has_events()) {
    co_await events_.stream_to(call);
  } else {
    proto::Reply reply = co_await serve_sandbox(*call, caller, request);
    finish_in_parts(*call, std::move(reply));
  }
}

Task<> Api::serve_job(CallPtr call, Tenant& caller, const proto::CreateRequest& request) {
  check_job(request);
  if (puller_.has_registries()) co_await puller_.ensure(caller, request.snapshot());
  SandboxPtr sandbox;
  proto::Command command;
  std::shared_ptr<GuestRelay> relay;
  std::exception_ptr failure;
  const auto start = [&] {
    try {
      const auto vm = sandbox->running_vm();
      command = sandbox->complete(request.command());
      relay = start_command(host_.executor, call, vm, command);
    } catch (const Error&) {
      // The sandbox may stay, so its ID must come before the error.
      failure = std::current_exception();
    }
  };
  // The guest gets its command first, and works while the client and the observers hear of the sandbox. But it is an
  // observer that has the guest track its changes, which must begin before the command does.
  const bool starts_early = !request.options().audit_changes();
  const Creator::Answer answer = [&](const std::vector<SandboxPtr>& made) {
    sandbox = made.front();
    if (starts_early) start();
    call->send(describe(sandbox));
  };
  co_await creator_.create(*call, caller, request, answer);
  if (!starts_early) start();
  // Nothing has waited since the answer, so the audit log misses none of the guest's replies.
  audit_.follow_command(*call, caller, *sandbox, command);
  if (failure) std::rethrow_exception(failure);
  open_calls_.erase(call);
  co_await relay->pass_input();
}

Task<proto::Reply> Api::serve_sandbox(Call& call, Tenant& caller, const proto::Request& request) {
  SandboxPtr sandbox;
  std::vector<SandboxPtr> made;
  proto::Reply reply;
  switch (request.body_case()) {
    case proto::Request::kBranch:
      made = co_await creator_.branch(call, caller, request.branch());
      co_return describe_all(made);
    case proto::Request::kBoot:
      sandbox = co_await creator_.boot(call, caller, request.boot());
      co_return describe(sandbox);
    case proto::Request::kListSandboxes:
      made = request.list_sandboxes().idempotency_key().empty()
                 ? table_.matching(caller, request.list_sandboxes().labels())
                 : table_.made_with_key(caller, request.list_sandboxes().idempotency_key());
      reply = describe_all(made);
      reply.mutable_sandboxes()->set_more(
          cut_to_page(*reply.mutable_sandboxes()->mutable_sandboxes(), request.list_sandboxes().page()));
      co_return reply;
    case proto::Request::kKeep:
      for (const std::string& id : request.keep().sandboxes()) table_.keep(*table_.find(caller, id));
      reply.mutable_done();
      co_return reply;
    case proto::Request::kInspect:
      sandbox = table_.find(caller, request.inspect().id());
      sandbox->measure();
      reply = describe(sandbox);
      reply.mutable_sandbox()->set_stored_bytes(
          host_.store.unshared_bytes(sandbox->base ? sandbox->base->id() : sandbox->paused_snapshot_id));
      if (request.inspect().with_steps() && sandbox->requested) {
        co_await pool::describe_start(sandbox->vm, *sandbox->requested, *reply.mutable_sandbox());
      }
      co_return reply;
    case proto::Request::kRemove:
      sandbox = table_.find(caller, request.remove().id());
      // Only a second request is a mistake: a client cannot know whether its sandbox has just ended.
      if (sandbox->state() == proto::Sandbox::ENDED && sandbox->description.cause() == proto::Sandbox::REQUEST) {
        sandbox->running_vm();
      }
      co_await lifecycle_.remove(sandbox, proto::Sandbox::REQUEST, "it was removed");
      reply.mutable_done();
      co_return reply;
    case proto::Request::kLogs: {
      sandbox = table_.find(caller, request.logs().id());
      std::string text = sandbox->last_console;
      if (const auto vm = sandbox->vm) text = co_await vm->console();
      reply.mutable_console()->set_text(std::move(text));
      co_return reply;
    }
    case proto::Request::kCommit:
      *reply.mutable_snapshot() = co_await lifecycle_.commit(call, caller, request.commit());
      co_return reply;
    case proto::Request::kPause:
      sandbox = table_.find(caller, request.pause().id());
      co_await lifecycle_.pause(sandbox, proto::Sandbox::REQUEST);
      co_return describe(sandbox);
    case proto::Request::kResume:
      sandbox = table_.find(caller, request.resume().id());
      co_await lifecycle_.resume(call, sandbox);
      co_return describe(sandbox);
    case proto::Request::kTokens:
      sandbox = table_.find(caller, request.tokens().sandbox());
      *reply.mutable_tokens() = host_.tenants.tokens_for(call.peer(), sandbox->id());
      co_return reply;
    case proto::Request::kUpdate:
      sandbox = table_.find(caller, request.update().sandbox());
      co_await lifecycle_.update(sandbox, request.update());
      co_return describe(sandbox);
    default:
      co_return co_await serve_snapshot(call, caller, request);
  }
}

Task<proto::Reply> Api::serve_snapshot(Call& call, const Tenant& caller, const proto::Request& request) {
  proto::Reply reply;
  reply.mutable_done();
  switch (request.body_case()) {
    case proto::Request::kListSnapshots:
      *reply.mutable_snapshots() = snapshots_.list(caller, request.list_snapshots().all());
      if (request.list_snapshots().has_page()) {
        reply.mutable_snapshots()->set_more(
            cut_to_page(*reply.mutable_snapshots()->mutable_snapshots(), request.list_snapshots().page()));
      }
      break;
    case proto::Request::kInspectSnapshot:
      *reply.mutable_snapshot() = co_await snapshots_.look_up(call, caller, request.inspect_snapshot().name());
      break;
    case proto::Request::kRemoveSnapshot:
      co_await snapshots_.remove(caller, request.remove_snapshot().name());
      break;
    case proto::Request::kVerifySnapshot:
      co_await snapshots_.verify(caller, request.verify_snapshot().name());
      break;
    case proto::Request::kTagSnapshot: {
      const pool::SnapshotPtr snapshot = co_await snapshots_.resolve(caller, request.tag_snapshot().snapshot());
      *reply.mutable_snapshot() = co_await snapshots_.publish(caller, snapshot, request.tag_snapshot().name());
      break;
    }
    case proto::Request::kRollbackSnapshot:
      *reply.mutable_snapshot() = co_await snapshots_.rollback(caller, request.rollback_snapshot().name());
      break;
    case proto::Request::kCollectGarbage:
      host_.launcher.forget_closed_snapshots();
      co_await host_.workers.run([&] {
        const auto collected = host_.store.collect_garbage();
        reply.mutable_collected()->set_files(collected.files);
        reply.mutable_collected()->set_bytes(collected.bytes);
      });
      break;
    default:
      co_return co_await serve_host(caller, request);
  }
  co_return reply;
}

Task<proto::Reply> Api::serve_host(const Tenant& caller, const proto::Request& request) {
  proto::Reply reply;
  reply.mutable_done();
  switch (request.body_case()) {
    case proto::Request::kAuthenticate:
      break;
    case proto::Request::kStatus:
      *reply.mutable_status() = status_for(caller);
      break;
    case proto::Request::kMetrics:
      reply.mutable_metrics()->set_text(host_.metrics.render(status_for(caller), table_.running().size(),
                                                             host_.pools.list(), host_.pages.statistics()));
      break;
    case proto::Request::kSetPool:
      co_await puller_.ensure(caller, request.set_pool().snapshot());
      *reply.mutable_pool() = co_await host_.pools.set(request.set_pool());
      break;
    case proto::Request::kListPools: {
      const proto::PoolList all = caller.admin ? host_.pools.list() : host_.pools.list(caller.sharing_group);
      reply.mutable_pools();
      for (const proto::Pool& pool : all.pools()) {
        if (snapshot::is_snapshot_id(pool.snapshot()) ? caller.admin : can_see_name(caller, pool.snapshot()))
          *reply.mutable_pools()->add_pools() = pool;
      }
      break;
    }
    case proto::Request::kRemovePool:
      co_await host_.pools.remove(request.remove_pool().name());
      break;
    case proto::Request::kCreateKey:
      *reply.mutable_key() = co_await host_.tenants.create_key(request.create_key().tenant());
      break;
    case proto::Request::kListKeys:
      *reply.mutable_keys() = host_.tenants.list_keys();
      break;
    case proto::Request::kRemoveKey:
      co_await host_.tenants.remove_key(request.remove_key().id());
      break;
    default:
      fail(ErrorCode::unsupported, "forkd " FORKD_VERSION " does not know this request");
  }
  co_return reply;
}

proto::Status Api::status_for(const Tenant& caller) const {
  proto::Status status = host_.status();
  status.set_tenant(caller.name);
  status.set_admin(caller.admin);
  status.set_sharing_group(caller.sharing_group);
  status.set_sandboxes((caller.admin ? table_.living() : table_.of_tenant(caller)).size());
  return status;
}

}  // namespace forkd::daemon
