#include "forkd/api.h"

#include "forkd/command_relay.h"
#include "pool/process_memory.h"

namespace forkd::daemon {
namespace {

// Sends all but the last part, which it returns.
proto::Reply list_in_parts(Call& call, const std::vector<SandboxPtr>& sandboxes) {
  proto::Reply reply;
  reply.mutable_sandboxes();
  size_t bytes = 0;
  for (const SandboxPtr& sandbox : sandboxes) {
    if (bytes > max_frame_bytes / 2) {
      call.send(std::exchange(reply, {}));
      bytes = 0;
    }
    *reply.mutable_sandboxes()->add_sandboxes() = sandbox->description;
    bytes += sandbox->description.ByteSizeLong();
  }
  return reply;
}

proto::Reply describe(const SandboxPtr& sandbox) {
  proto::Reply reply;
  *reply.mutable_sandbox() = sandbox->description;
  return reply;
}

}  // namespace

Task<> Api::serve(CallPtr call, proto::Request request) {
  if (request.has_exec()) {
    const SandboxPtr sandbox = sandboxes_.table().find(request.exec().sandbox());
    const auto vm = sandbox->running_vm();
    proto::Command command = sandbox->complete(request.exec().command());
    co_await relay_command(call, vm, std::move(command));
  } else {
    proto::Reply reply = co_await serve_sandbox(*call, request);
    call->finish(std::move(reply));
  }
}

Task<proto::Reply> Api::serve_sandbox(Call& call, const proto::Request& request) {
  const SandboxTable& table = sandboxes_.table();
  SandboxPtr sandbox;
  proto::Reply reply;
  switch (request.body_case()) {
    case proto::Request::kCreate:
      sandbox = co_await sandboxes_.create(call, request.create());
      co_return describe(sandbox);
    case proto::Request::kBoot:
      sandbox = co_await sandboxes_.boot(call, request.boot());
      co_return describe(sandbox);
    case proto::Request::kListSandboxes:
      co_return list_in_parts(call, table.matching(request.list_sandboxes().labels()));
    case proto::Request::kInspect:
      sandbox = table.find(request.inspect().id());
      reply = describe(sandbox);
      if (sandbox->vm) reply.mutable_sandbox()->set_private_memory_bytes(pool::anonymous_bytes(sandbox->vm->pid()));
      co_return reply;
    case proto::Request::kRemove:
      sandbox = table.find(request.remove().id());
      co_await sandboxes_.remove(sandbox);
      reply.mutable_done();
      co_return reply;
    case proto::Request::kLogs: {
      sandbox = table.find(request.logs().id());
      std::string text = sandbox->last_console;
      if (const auto vm = sandbox->vm) text = co_await vm->console();
      reply.mutable_console()->set_text(std::move(text));
      co_return reply;
    }
    case proto::Request::kCommit:
      *reply.mutable_snapshot() = co_await sandboxes_.commit(request.commit());
      co_return reply;
    case proto::Request::kBranch: {
      const std::vector<SandboxPtr> branches = co_await sandboxes_.branch(call, request.branch());
      co_return list_in_parts(call, branches);
    }
    case proto::Request::kPause:
      sandbox = table.find(request.pause().id());
      co_await sandboxes_.pause(sandbox);
      co_return describe(sandbox);
    case proto::Request::kResume:
      sandbox = table.find(request.resume().id());
      co_await sandboxes_.resume(sandbox);
      co_return describe(sandbox);
    default:
      co_return co_await serve_host(request);
  }
}

Task<proto::Reply> Api::serve_host(const proto::Request& request) {
  snapshot::Store& store = host_.store;
  proto::Reply reply;
  reply.mutable_done();
  switch (request.body_case()) {
    case proto::Request::kStatus:
      *reply.mutable_status() = host_.status();
      reply.mutable_status()->set_sandboxes(sandboxes_.table().living_count());
      break;
    case proto::Request::kListSnapshots:
      reply.mutable_snapshots();
      for (auto& found : store.list()) *reply.mutable_snapshots()->add_snapshots() = with_problem(std::move(found));
      break;
    case proto::Request::kInspectSnapshot:
      *reply.mutable_snapshot() = with_problem(store.inspect(request.inspect_snapshot().name()));
      break;
    case proto::Request::kRemoveSnapshot:
      co_await host_.workers.run([&] { store.remove(request.remove_snapshot().name()); });
      host_.pools.names_changed();
      break;
    case proto::Request::kVerifySnapshot:
      co_await host_.workers.run([&] { store.verify(request.verify_snapshot().name()); });
      break;
    case proto::Request::kTagSnapshot: {
      const pool::SnapshotPtr snapshot = co_await host_.resolve(request.tag_snapshot().snapshot());
      *reply.mutable_snapshot() = co_await host_.publish(snapshot, request.tag_snapshot().name());
      break;
    }
    case proto::Request::kCollectGarbage:
      co_await host_.workers.run([&] {
        const auto collected = store.collect_garbage();
        reply.mutable_collected()->set_files(collected.files);
        reply.mutable_collected()->set_bytes(collected.bytes);
      });
      break;
    case proto::Request::kSetPool:
      *reply.mutable_pool() = co_await host_.pools.set(request.set_pool());
      break;
    case proto::Request::kListPools:
      *reply.mutable_pools() = host_.pools.list();
      break;
    case proto::Request::kRemovePool:
      co_await host_.pools.remove(request.remove_pool().name());
      break;
    default:
      fail(ErrorCode::unsupported, "forkd " FORKD_VERSION " does not know this request");
  }
  co_return reply;
}

// Whether this host can run a snapshot is known once the snapshot has been opened.
proto::Snapshot Api::with_problem(proto::Snapshot snapshot) const {
  const pool::SnapshotPtr open = host_.store.find_open(snapshot.id());
  if (open && snapshot.problem().empty()) {
    snapshot.set_problem(host_.launcher.why_unusable(open->description()).value_or(""));
  }
  return snapshot;
}

}  // namespace forkd::daemon
