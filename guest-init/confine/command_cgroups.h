#pragma once

#include <string>
#include <vector>

#include "base/fd.h"
#include "guest-init/runtime/machine.h"

namespace forkd::guest {

// Gives each command a cgroup of its own, which is how all that it started can be found. Making one costs more than a
// small command does, so those that have emptied are used again.
class CommandCgroups {
 public:
  // `parent` is the workload's folder, and outlives this.
  explicit CommandCgroups(int parent) : parent_(parent) {}

  Workload::Forked fork();
  // Finds the cgroups that have emptied. Doing so ahead of a snapshot spares each clone the search.
  void collect();

 private:
  struct Leaf {
    std::string name;
    Fd folder;
    Fd events;
    bool killed = false;
  };
  class Tree;

  Leaf take();
  Leaf make();
  void remove(const Leaf& leaf) const;

  int parent_;
  uint64_t made_ = 0;
  std::vector<Leaf> empty_;
  std::vector<Leaf> left_;  // Their commands have ended, but what those started may still run.
};

}  // namespace forkd::guest
