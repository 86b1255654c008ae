#pragma once

#include "forkd/api/ask.h"
#include "forkd/network/egress.h"
#include "forkd/sandbox/capturer.h"

namespace forkd::daemon {

// The calls that describe a sandbox, or take it through its life.
struct SandboxCalls {
  Task<> inspect(const Ask& ask) const;
  static Task<> logs(const Ask& ask);
  void tokens(const Ask& ask) const;
  Task<> update(const Ask& ask) const;
  Task<> keep(const Ask& ask) const;
  Task<> commit(const Ask& ask) const;
  Task<> pause(const Ask& ask) const;
  Task<> resume(const Ask& ask) const;
  Task<> remove(const Ask& ask) const;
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
