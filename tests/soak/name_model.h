#pragma once

#include <mutex>
#include <string>
#include <vector>

#include "base/locked.h"
#include "tests/soak/guests.h"

namespace forkd::test {

// What a snapshot's name may point at. One client at a time moves it, while any number fork it.
class NameModel {
 public:
  struct Version {
    bool exists = false;
    std::string snapshot_id;
    Contents contents;
  };

  explicit NameModel(std::string text) : text_(std::move(text)) {}

  const std::string& text() const { return text_; }
  Version acknowledged() {
    const auto history = history_.lock();
    return history->versions.at(history->acknowledged);
  }

  // A fork may get the version that was acknowledged when it was asked for, or any that was proposed since.
  size_t mark() { return history_.lock()->acknowledged; }
  std::vector<Version> since(size_t mark) {
    const auto history = history_.lock();
    return {history->versions.begin() + static_cast<ptrdiff_t>(mark), history->versions.end()};
  }

  // The rest is for the holder of this.
  std::unique_lock<std::mutex> try_to_hold() { return {mover_, std::try_to_lock}; }
  void propose(Version version) { history_.lock()->versions.push_back(std::move(version)); }
  void withdraw() { history_.lock()->versions.pop_back(); }
  void confirm(const std::string& snapshot_id) {
    const auto history = history_.lock();
    history->versions.back().snapshot_id = snapshot_id;
    history->acknowledged = history->versions.size() - 1;
  }

 private:
  struct History {
    std::vector<Version> versions{Version()};
    size_t acknowledged = 0;
  };

  std::string text_;
  std::mutex mover_;
  Locked<History> history_;
};

}  // namespace forkd::test
