#pragma once

#include "forkd/api/ask.h"
#include "forkd/host/status.h"
#include "forkd/sandbox/directory.h"

namespace forkd::daemon {

// The calls about the host as a whole, and about API keys.
struct HostCalls {
  void status(const Ask& ask) const;
  Task<> read_metrics(const Ask& ask) const;
  Task<> create_key(const Ask& ask) const;
  Task<> remove_key(const Ask& ask) const;
  void list_keys(const Ask& ask) const;

  const HostStatus& host;
  const Metrics& metrics;
  const Directory& directory;
  Tenants& tenants;

 private:
  proto::Status status_for(const Tenant& caller) const;
};

}  // namespace forkd::daemon
