#pragma once

#include "forkd/api/call_context.h"
#include "forkd/network/egress.h"
#include "forkd/sandbox/capturer.h"

namespace forkd::daemon {

// The calls that describe a sandbox, or take it through its life.
struct SandboxCalls {
  Task<> inspect(const CallContext& context) const;
  static Task<> logs(const CallContext& context);
  void tokens(const CallContext& context) const;
  Task<> update(const CallContext& context) const;
  Task<> keep(const CallContext& context) const;
  Task<> commit(const CallContext& context) const;
  Task<> pause(const CallContext& context) const;
  Task<> resume(const CallContext& context) const;
  Task<> remove(const CallContext& context) const;
  // Removes this loop's sandboxes that are tied to the connection.
  void remove_tied_to(uint64_t connection_number) const;

  const Loops& loops;
  const Directory& directory;
  Lifecycle& lifecycle;
  Editor& editor;
  Capturer& capturer;
  const network::Egress& egress;
  const Tenants& tenants;
  const snapshot::Store& store;
};

}  // namespace forkd::daemon
