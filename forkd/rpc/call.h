#pragma once

#include <sys/types.h>

#include <deque>
#include <functional>
#include <memory>
#include <optional>

#include "base/async/notifier.h"
#include "forkd/rpc/scope.h"
#include "proto/api.pb.h"

namespace forkd::daemon {

class Connection;

// Who is at the other end of a connection.
struct Peer {
  uid_t uid = 0;
  std::optional<std::string> key_digest;  // Once it has offered a key, right or wrong.
  std::optional<Scope> scope;             // If that was a token, or it asked for public ports.
};

// One request of a client, from its arrival to its last reply. It belongs to the loop that serves it, which need not
// be that of its connection.
class Call : public std::enable_shared_from_this<Call> {
 public:
  // Sees the requests that continue a call, and each reply.
  class Watcher {
   public:
    virtual ~Watcher() = default;
    virtual void on_request(const proto::Request& /*request*/) {}
    virtual void on_reply(const proto::Reply& reply) = 0;
  };

  Call(std::shared_ptr<Connection> connection, uint64_t id, Executor loop);
  // For work that no client asked for. It never ends, and nothing can be sent on it.
  Call() = default;
  void watch(std::unique_ptr<Watcher> watcher) { watcher_ = std::move(watcher); }

  uint64_t connection_number() const;
  Clock::time_point arrival() const { return arrival_; }
  // Any thread may use these two. The peer is as of the call's arrival.
  const Peer& peer() const { return peer_; }
  const Executor& loop() const { return loop_; }

  // Once its last reply is sent, or the client has cancelled it or gone.
  bool ended() const { return ended_; }
  void throw_if_ended() const;
  // The client has left so much unread that nothing should be sent that it did not ask for.
  bool far_behind() const;

  // All three do nothing if the call has ended.
  void send(proto::Reply reply);
  void finish(proto::Reply reply);
  void finish(const std::exception& error);

  // The next request that continues this call. Empty once it has ended.
  Task<std::optional<proto::Request>> next();

  // Whether it has ended, as soon as it does or when the deadline comes.
  Task<bool> ends_by(Clock::time_point deadline);

  // The client has yet to read much of what it was sent.
  bool congested() const;
  // Runs the callback once the client has read most of what it was sent, which may be at once. It replaces an
  // earlier one that has not run.
  void when_writable(std::function<void()> callback);
  // The same for a task. It also returns when the call ends.
  Task<> until_writable();
  // Runs the callback if the client cancels the call or goes.
  void on_cancel(std::function<void()> callback) { on_cancel_ = std::move(callback); }

 private:
  friend class Connection;

  void deliver(proto::Request request);
  void cancel();
  void note_writable();
  void end();

  std::shared_ptr<Connection> connection_;
  uint64_t id_ = 0;
  Peer peer_;
  Executor loop_;
  Clock::time_point arrival_ = Clock::now();
  bool ended_ = false;
  std::deque<proto::Request> inbox_;
  Notifier changed_;
  std::function<void()> on_writable_;
  std::function<void()> on_cancel_;
  std::unique_ptr<Watcher> watcher_;
};

using CallPtr = std::shared_ptr<Call>;

}  // namespace forkd::daemon
