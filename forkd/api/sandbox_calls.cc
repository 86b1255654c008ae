#include "forkd/api/sandbox_calls.h"

#include "pool/start_trace.h"

namespace forkd::daemon {

Task<> SandboxCalls::inspect(const Ask& ask) const {
  const Sandbox& sandbox = *ask.sandbox;
  if (sandbox.vm) co_await run_blocking([&] { sandbox.measure(); });
  proto::Sandbox described = sandbox.describe();
  described.set_stored_bytes(store.unshared_bytes(sandbox.base ? sandbox.base->id() : sandbox.paused_snapshot_id));
  if (ask.request.inspect().with_steps() && sandbox.requested) {
    co_await pool::describe_start(sandbox.vm, *sandbox.requested, described);
  }
  ask.answer(&proto::Reply::mutable_sandbox, std::move(described));
}

Task<> SandboxCalls::logs(const Ask& ask) {
  std::string text = ask.sandbox->last_console;
  if (const auto vm = ask.sandbox->vm) text = co_await vm->console();
  proto::Console console;
  console.set_text(std::move(text));
  ask.answer(&proto::Reply::mutable_console, std::move(console));
}

void SandboxCalls::tokens(const Ask& ask) const {
  ask.answer(&proto::Reply::mutable_tokens, tenants.tokens_for(ask.call->peer(), ask.sandbox->id));
}

Task<> SandboxCalls::update(const Ask& ask) const {
  egress.check_allowlist(ask.sandbox->tenant, ask.request.update().allow().rules());
  co_await editor.update(ask.sandbox, ask.request.update());
  ask.answer(&proto::Reply::mutable_sandbox, ask.sandbox->describe());
}

Task<> SandboxCalls::keep(const Ask& ask) const {
  for (const std::string& id : ask.request.keep().sandboxes()) {
    const SandboxPtr sandbox = directory.find(ask.caller, id);
    co_await run_on(loops[sandbox->loop], editor.keep(sandbox));
  }
  ask.done();
}

Task<> SandboxCalls::commit(const Ask& ask) const {
  proto::Snapshot snapshot = co_await capturer.commit(*ask.call, ask.caller, ask.sandbox, ask.request.commit());
  ask.answer(&proto::Reply::mutable_snapshot, std::move(snapshot));
}

Task<> SandboxCalls::pause(const Ask& ask) const {
  co_await lifecycle.pause(ask.sandbox, proto::Sandbox::REQUEST);
  ask.answer(&proto::Reply::mutable_sandbox, ask.sandbox->describe());
}

Task<> SandboxCalls::resume(const Ask& ask) const {
  co_await lifecycle.resume(*ask.call, ask.sandbox);
  ask.answer(&proto::Reply::mutable_sandbox, ask.sandbox->describe());
}

Task<> SandboxCalls::remove(const Ask& ask) const {
  const Sandbox& sandbox = *ask.sandbox;
  // Only a second request is a mistake: a client cannot know whether its sandbox has just ended.
  if (sandbox.state.is(Phase::ended) && sandbox.description.cause() == proto::Sandbox::REQUEST) sandbox.running_vm();
  co_await lifecycle.remove(ask.sandbox, proto::Sandbox::REQUEST, "it was removed");
  ask.done();
}

void SandboxCalls::remove_tied_to(uint64_t connection_number) const {
  for (const SandboxPtr& sandbox : directory.owned_by(connection_number)) {
    if (sandbox->loop != Loops::current()) continue;
    spawn(loops.here(), lifecycle.remove(sandbox, proto::Sandbox::DISCONNECT, "its client disconnected"));
  }
}

}  // namespace forkd::daemon
