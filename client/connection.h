#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <set>
#include <string>

#include "base/fd.h"
#include "base/frame.h"
#include "proto/api.pb.h"

namespace forkd::client {

// Requests and replies on one socket, with any number of calls open. It belongs to one thread at a time.
//
// A call's Error is returned like any other reply. An error of the connection itself is thrown.
class Connection {
 public:
  // If no daemon listens, the error is ErrorCode::unavailable and says how to start one.
  explicit Connection(const std::string& socket_path);
  // Takes a connected, blocking stream socket.
  explicit Connection(Fd socket) : socket_(std::move(socket)) {}

  int fd() const { return socket_.get(); }
  uint64_t next_id() { return ++last_id_; }

  // Gives the request a fresh ID, sends it, and returns the ID.
  uint64_t start(proto::Request request);
  // Replies that arrive while the socket is full are kept, so a long pipeline cannot deadlock.
  void send(const proto::Request& request);

  // Waits for the next reply to any call.
  proto::Reply receive() { return receive(any_call); }
  // Waits for the next reply to one call, and keeps the others' for later.
  proto::Reply receive(uint64_t id);

  // Cancels an open call, and drops whatever replies it still gets. Never blocks.
  void abandon(uint64_t id);

  // For a caller that polls fd() itself. None of these blocks.
  void queue(const proto::Request& request);
  bool has_queued() const { return !outgoing_.empty(); }
  void write_available();
  void read_available();
  std::optional<proto::Reply> take() { return take(any_call); }
  std::optional<proto::Reply> take(uint64_t id);

 private:
  static constexpr uint64_t any_call = 0;

  void flush();
  void read(int flags);

  Fd socket_;
  FrameDecoder decoder_;
  std::string outgoing_;
  std::deque<proto::Reply> kept_;
  std::set<uint64_t> abandoned_;
  uint64_t last_id_ = 0;
  bool closed_ = false;
};

// Throws the reply's Error, if it is one.
void throw_if_error(const proto::Reply& reply);

}  // namespace forkd::client
