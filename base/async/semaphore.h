#pragma once

#include <map>
#include <string>

#include "base/async/task.h"
#include "base/locked.h"

namespace forkd {

// Lets a limited number of tasks in at once, in the order of their arrival. They may be on different loops. Copies
// share one state.
class Semaphore {
 public:
  // Lets the next task in when it goes.
  using Permit = std::shared_ptr<void>;

  explicit Semaphore(size_t capacity);
  Task<Permit> acquire() const;

 private:
  struct State;
  std::shared_ptr<Locked<State>> state_;
};

// Lets one task in at a time for each key. A key that is not in use takes no memory. It must outlive its permits.
class KeyedMutex {
 public:
  Task<Semaphore::Permit> acquire(std::string key);

 private:
  struct Line {
    Semaphore turn{1};
    size_t tasks = 0;
  };
  Locked<std::map<std::string, Line>> lines_;
};

}  // namespace forkd
