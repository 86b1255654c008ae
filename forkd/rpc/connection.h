#pragma once

#include <atomic>
#include <map>
#include <set>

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
  // Chooses the loop that is to serve a request. It runs on the connection's loop, which is the default. The request
  // is `alone` if its connection has no other call open.
  virtual std::optional<Executor> place(const Peer& /*peer*/, const proto::Request& /*request*/, bool /*alone*/) {
    return std::nullopt;
  }
  // Finishes the call, or throws the error that is to finish it.
  virtual Task<> serve(CallPtr call, proto::Request request) = 0;
  // Runs on each loop that has served a call of the connection, after those calls have been cancelled.
  virtual void disconnected(uint64_t connection_number) = 0;
};

// A user other than root and the daemon's own can have only so many open.
constexpr size_t max_connections_per_user = 256;

// Each connection goes to the one of `loops` that has the fewest. Without any, all stay on the caller's.
Task<> accept_connections(Fd listener, Service& service, std::vector<Executor> loops = {});

// Frames and calls on one client's socket. A client that sends faster than it is served, or than it reads, is held
// back by that socket.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  static constexpr size_t max_open_calls = 4096;

  Connection(const Executor& loop, Fd socket, uint64_t number, uid_t uid, Service& service)
      : loop_(loop), socket_(loop, socket.release()), number_(number), peer_{uid}, service_(service) {}

  // Returns when the client has gone. `open_count` is its user's.
  static Task<> run(std::shared_ptr<Connection> self, std::atomic<size_t>& open_count);

  // For a new Call.
  const Peer& peer() const { return peer_; }

  // The rest is for a Call on any loop. Its last reply frees its ID.
  uint64_t number() const { return number_; }
  void write(const proto::Reply& reply);
  bool congested() const;
  bool outbox_is_full() const;
  void tell_when_writable(CallPtr call);
  // The call has taken this request out of its queue.
  void release_input(const proto::Request& request);

 private:
  using Socket = asio::posix::stream_descriptor;

  Task<> read_frames();
  bool has_room() const;
  void dispatch(std::string_view frame);
  void continue_call(const CallPtr& call, proto::Request request);
  void refuse(uint64_t call_id, const std::exception& error);
  void enqueue(std::string frame);
  void flush();
  void note_room();

  const Executor loop_;
  Socket socket_;
  const uint64_t number_;
  Peer peer_;
  Service& service_;
  FrameDecoder decoder_;
  std::map<uint64_t, CallPtr> calls_;
  std::vector<Executor> serving_loops_;
  std::set<CallPtr> awaiting_room_;
  size_t held_input_bytes_ = 0;
  std::deque<std::string> outbox_;
  std::atomic<size_t> unsent_bytes_ = 0;  // In the outbox, and on their way there from other loops.
  size_t front_sent_bytes_ = 0;
  bool broken_ = false;
  Notifier room_made_;
};

}  // namespace forkd::daemon
