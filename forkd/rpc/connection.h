#pragma once

#include <map>

#include "base/async/notifier.h"
#include "base/fd.h"
#include "base/frame.h"
#include "forkd/rpc/call.h"

// clang-format off
#include <boost/asio/posix/stream_descriptor.hpp>
// clang-format on

namespace forkd::daemon {

// What connections serve.
class Service {
 public:
  virtual ~Service() = default;
  // Finishes the call, or throws the error that is to finish it.
  virtual Task<> serve(CallPtr call, proto::Request request) = 0;
  // Comes after the connection's calls have been cancelled.
  virtual void disconnected(uint64_t connection_number) = 0;
};

// A user other than root and the daemon's own can have only so many open.
constexpr size_t max_connections_per_user = 256;

Task<> accept_connections(Fd listener, Service& service);

// Frames and calls on one client's socket. A client that sends faster than it is served, or than it reads, is held
// back by that socket.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  static constexpr size_t max_open_calls = 4096;

  Connection(const Executor& executor, Fd socket, uint64_t number, uid_t uid, Service& service)
      : socket_(executor, socket.release()), number_(number), peer_{uid}, service_(service) {}

  // Returns when the client has gone. `open_count` is its user's.
  static Task<> run(std::shared_ptr<Connection> self, size_t& open_count);

  // The rest is for Call.
  uint64_t number() const { return number_; }
  const Peer& peer() const { return peer_; }
  void write(const proto::Reply& reply);
  bool congested() const;
  bool outbox_is_full() const;
  void hold_input(size_t bytes) { held_input_bytes_ += bytes; }
  void release_input(size_t bytes);
  void forget(uint64_t call_id) { calls_.erase(call_id); }

 private:
  using Socket = asio::posix::stream_descriptor;

  Task<> read_frames();
  bool has_room() const;
  void dispatch(std::string_view frame);
  void flush();
  void await_writable();

  Socket socket_;
  uint64_t number_;
  Peer peer_;
  Service& service_;
  FrameDecoder decoder_;
  std::map<uint64_t, CallPtr> calls_;
  size_t held_input_bytes_ = 0;
  std::deque<std::string> outbox_;
  size_t outbox_bytes_ = 0;
  size_t front_sent_bytes_ = 0;
  bool broken_ = false;
  Notifier room_made_;
};

}  // namespace forkd::daemon
