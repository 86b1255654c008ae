#pragma once

#include <mutex>
#include <utility>

namespace forkd {

// A value that can be reached only through its lock.
template <typename T>
class Locked {
 public:
  class Guard {
   public:
    T* operator->() const { return value_; }
    T& operator*() const { return *value_; }
    // For waiting on a condition variable.
    std::unique_lock<std::mutex>& native() { return lock_; }

   private:
    friend class Locked;
    Guard(std::mutex& mutex, T& value) : lock_(mutex), value_(&value) {}
    std::unique_lock<std::mutex> lock_;
    T* value_;
  };

  template <typename... Arguments>
  explicit Locked(Arguments&&... arguments) : value_(std::forward<Arguments>(arguments)...) {}

  Guard lock() { return Guard(mutex_, value_); }

 private:
  std::mutex mutex_;
  T value_;
};

}  // namespace forkd
