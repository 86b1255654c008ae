#pragma once

#include "base/async/notifier.h"
#include "base/async/semaphore.h"
#include "forkd/fleet/tls.h"
#include "proto/fleet.pb.h"

namespace forkd::fleet {

// A gateway's connection to one node's ledger, which all of its requests share.
class LedgerLink {
 public:
  LedgerLink(const Executor& executor, const TlsIdentity& identity) : stream_(executor, identity) {}

  TlsStream& stream() { return stream_; }
  // Returns nothing if the connection has broken. The node has then dropped this gateway's locks.
  Task<std::optional<proto::LedgerReply>> ask(proto::LedgerRequest request);
  bool broken() const { return broken_; }

 private:
  TlsStream stream_;
  bool broken_ = false;
  Semaphore writer_{1};
  uint64_t asked_ = 0;
  uint64_t answered_ = 0;
  Notifier answer_read_;
};

}  // namespace forkd::fleet
