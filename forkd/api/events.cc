#include "forkd/api/events.h"

namespace forkd::daemon {

Events::Events(SandboxTable& table, Tenants& tenants) : tenants_(tenants) {
  table.observe([this](proto::Event::Kind kind, const SandboxPtr& sandbox) { publish(kind, *sandbox); });
}

Task<> Events::stream_to(CallPtr call) {
  const auto place = listeners_.insert(listeners_.end(), call);
  proto::Reply listening;
  listening.mutable_done();
  call->send(std::move(listening));
  while (!call->ended()) co_await call->next();
  listeners_.erase(place);
}

void Events::publish(proto::Event::Kind kind, const Sandbox& sandbox) {
  for (const CallPtr& call : listeners_) {
    try {
      // Anew each time, since the listener's key may have been removed.
      if (!tenants_.identify(call->peer()).can_see(sandbox.tenant)) continue;
      if (call->far_behind())
        fail(ErrorCode::exhausted, "the client does not keep up, and has missed events from here on");
      proto::Reply reply;
      reply.mutable_event()->set_kind(kind);
      reply.mutable_event()->set_unix_ns(unix_time_ns());
      *reply.mutable_event()->mutable_sandbox() = sandbox.description;
      call->send(std::move(reply));
    } catch (const Error& error) {
      call->finish(error);
    }
  }
}

}  // namespace forkd::daemon
