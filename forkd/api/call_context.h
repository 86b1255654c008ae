#pragma once

#include "forkd/rpc/list_parts.h"
#include "forkd/sandbox/sandbox.h"

namespace forkd::daemon {

// A request whose caller is known, and may make it.
struct CallContext {
  // Each finishes the call.
  void done() const {
    proto::Reply reply;
    reply.mutable_done();
    call->finish(std::move(reply));
  }
  template <typename Message>
  void answer(Message* (proto::Reply::*field)(), Message value) const {
    proto::Reply reply;
    *(reply.*field)() = std::move(value);
    finish_in_parts(*call, std::move(reply));
  }

  CallPtr call;
  Tenant& caller;
  const proto::Request& request;
  SandboxPtr sandbox;  // If the table of calls says that it works on one. It belongs to this loop.
};

}  // namespace forkd::daemon
