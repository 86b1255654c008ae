#pragma once

#include "forkd/api/ask.h"
#include "forkd/audit/service.h"
#include "forkd/relay/guest_relay.h"
#include "forkd/sandbox/booter.h"
#include "forkd/sandbox/brancher.h"

namespace forkd::daemon {

// The calls that make sandboxes.
struct CreationCalls {
  // For a job, it returns the relay of the command, which goes on. Otherwise the call is finished.
  Task<std::shared_ptr<GuestRelay>> create(const Ask& ask) const;
  Task<> branch(const Ask& ask) const;
  Task<> boot(const Ask& ask) const;

  Creator& creator;
  Brancher brancher;
  Booter booter;
  const network::Egress& egress;
  audit::Service& audit;
  // Fetches a snapshot that the caller would not find otherwise, if the host has anywhere to fetch it from.
  std::function<Task<>(const Tenant&, std::string name)> ensure_snapshot;

 private:
  std::shared_ptr<GuestRelay> start_job(const Ask& ask, Created& created) const;
  void reply(const Ask& ask, Created& created, bool as_list) const;
};

}  // namespace forkd::daemon
