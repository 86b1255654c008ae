#pragma once

#include "guest-init/net/stub_resolver.h"
#include "guest-init/runtime/stream.h"

namespace forkd::guest {

// No socket blocks. All are empty in a guest that has no way out.
struct EgressSockets {
  Fd connections;  // Listens for each TCP connection to the outside, whatever its address.
  Fd queries;      // Gets DNS queries.
  Fd steering;     // The BPF link that steers connections to the listener, for as long as it is open.
  // Readable when the guest's own addresses have changed, which the steering has to know.
  Fd address_notices;
  Callback on_address_notice;
};

// Answers the guest's DNS queries, and offers each of its connections to the host, which decides.
class Egress {
 public:
  Egress(EventLoop& loop, StreamTable& streams, EgressSockets sockets);

 private:
  void accept_connection();
  void answer_query();

  EventLoop& loop_;
  StreamTable& streams_;
  EgressSockets sockets_;
  StubResolver resolver_;
  Watch connections_watch_;
  Watch queries_watch_;
  Watch addresses_watch_;
  Timer accept_again_;
  // A clone continues this count, so its streams never get a message that was meant for one of its parent's.
  uint64_t next_stream_ = guest_stream_bit;
};

}  // namespace forkd::guest
