#pragma once

#include "forkd/api/ask.h"
#include "forkd/audit/service.h"
#include "forkd/network/ports.h"

namespace forkd::daemon {

// The calls that reach into a sandbox's guest.
struct GuestCalls {
  Task<> exec(const Ask& ask) const;
  // For `list_commands`, `attach`, `steer` and `kill`.
  Task<> reach_detached_commands(const Ask& ask) const;
  Task<> files(const Ask& ask) const;
  Task<> connect_port(const Ask& ask) const;
  Task<> publish_port(const Ask& ask) const;
  Task<> unpublish_port(const Ask& ask) const;

  Lifecycle& lifecycle;
  network::Ports& ports;
  audit::Service& audit;
};

}  // namespace forkd::daemon
