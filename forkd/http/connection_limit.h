#pragma once

#include <list>

#include "base/async/task.h"
#include "base/locked.h"

namespace forkd::http {

// Bounds the connections of a port, on whichever loops they are. When there is one too many, the one that has been idle
// longest is closed, so that peers who only connect cannot lock out those who have work.
class ConnectionLimit {
 public:
  // Counts one connection, which starts out idle. It belongs to that connection's loop.
  class Slot {
   public:
    // `close` runs on `loop` if the connection is evicted, and never after the slot has gone.
    Slot(ConnectionLimit& limit, Executor loop, std::function<void()> close);
    Slot(const Slot&) = delete;
    Slot& operator=(const Slot&) = delete;
    ~Slot();

    // Protects the connection from eviction. Returns false if that has come already.
    bool set_busy();
    // Puts it last in the order of eviction.
    void set_idle();

   private:
    void leave_queue(std::list<Slot*>& idle);

    ConnectionLimit& limit_;
    const Executor loop_;
    const std::shared_ptr<std::function<void()>> close_;
    // The limit's lock guards these two.
    std::optional<std::list<Slot*>::iterator> idle_place_;
    bool evicted_ = false;
  };

  explicit ConnectionLimit(size_t max_open) : max_open_(max_open) {}

 private:
  struct State {
    size_t open = 0;
    std::list<Slot*> idle;  // The one that has been idle longest comes first.
  };

  const size_t max_open_;
  Locked<State> state_;
};

}  // namespace forkd::http
