#pragma once

#include "proto/api.pb.h"
#include "tests/fuzz/peer.h"

namespace forkd::fuzz {

// What a guest has a say in.
struct GuestSide {
  std::vector<std::string_view> output;  // Of each command, and of the server on each port.
  proto::FileItems items;
  std::optional<uint64_t> failing_call;  // Counted on each connection.
  proto::Error::Code failure = proto::Error::NOT_FOUND;
  bool paused = false;
};

// One connection to a daemon that grants every request. It is the mock behind the HTTP server.
class GrantingDaemon {
 public:
  explicit GrantingDaemon(const GuestSide& guest) : guest_(guest) {}

  // Answers what has arrived, and says whether anything moved.
  bool pump();

  Peer peer;
  std::string sent_to_port;

 private:
  void answer(const proto::Request& request);
  void answer_stream(const proto::Request& request);
  void send(bool last);

  const GuestSide& guest_;
  proto::Reply reply_;
};

}  // namespace forkd::fuzz
