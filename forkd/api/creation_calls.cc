#include "forkd/api/creation_calls.h"

#include "forkd/relay/command_relay.h"

namespace forkd::daemon {

Task<std::shared_ptr<GuestRelay>> CreationCalls::create(const Ask& ask) const {
  const proto::CreateRequest& request = ask.request.create();
  egress.check_allowlist(ask.caller, request.options().allow());
  if (request.has_command()) check_job(request);
  if (ensure_snapshot) co_await ensure_snapshot(ask.caller, request.snapshot());
  Created created = co_await creator.create(*ask.call, ask.caller, request);
  if (request.has_command()) co_return start_job(ask, created);
  reply(ask, created, request.count() != 0);
  co_return nullptr;
}

// The guest gets its command first, and works while the client and the observers hear of the sandbox.
std::shared_ptr<GuestRelay> CreationCalls::start_job(const Ask& ask, Created& created) const {
  const Sandbox& sandbox = *created.sandboxes.front();
  // It is an observer that has the guest track its changes, which must begin before the command does.
  if (sandbox.options.audit_changes()) creator.announce(created);
  proto::Command command;
  std::shared_ptr<GuestRelay> relay;
  std::exception_ptr failure;
  try {
    const auto vm = sandbox.running_vm();
    command = sandbox.complete(ask.request.create().command());
    relay = start_command(ask.call, vm, command);
  } catch (const Error&) {
    // The sandbox may stay, so its ID must come before the error.
    failure = std::current_exception();
  }
  proto::Reply made;
  *made.mutable_sandbox() = sandbox.describe();
  ask.call->send(std::move(made));
  creator.announce(created);
  // Nothing has waited since the command went out, so the audit log misses none of the guest's replies.
  audit.follow_command(*ask.call, ask.caller, sandbox, command);
  if (failure) std::rethrow_exception(failure);
  return relay;
}

Task<> CreationCalls::branch(const Ask& ask) const {
  egress.check_allowlist(ask.sandbox->tenant, ask.request.branch().options().allow());
  Created created = co_await brancher.branch(*ask.call, ask.sandbox, ask.request.branch());
  reply(ask, created, true);
}

Task<> CreationCalls::boot(const Ask& ask) const {
  egress.check_allowlist(ask.caller, ask.request.boot().options().allow());
  Created created = co_await booter.boot(*ask.call, ask.caller, ask.request.boot());
  reply(ask, created, false);
}

void CreationCalls::reply(const Ask& ask, Created& created, bool as_list) const {
  if (as_list) {
    proto::SandboxList list;
    for (const SandboxPtr& sandbox : created.sandboxes) *list.add_sandboxes() = sandbox->describe();
    ask.answer(&proto::Reply::mutable_sandboxes, std::move(list));
  } else {
    ask.answer(&proto::Reply::mutable_sandbox, created.sandboxes.front()->describe());
  }
  creator.announce(created);
}

}  // namespace forkd::daemon
