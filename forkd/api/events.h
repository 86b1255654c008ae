#pragma once

#include <list>

#include "forkd/sandbox/table.h"

namespace forkd::daemon {

// Tells each client that listens what becomes of the sandboxes that it can see.
class Events {
 public:
  Events(SandboxTable& table, Tenants& tenants);

  // Returns when the call has ended.
  Task<> stream_to(CallPtr call);

 private:
  void publish(proto::Event::Kind kind, const Sandbox& sandbox);

  Tenants& tenants_;
  std::list<CallPtr> listeners_;
};

}  // namespace forkd::daemon
