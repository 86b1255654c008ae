#pragma once

#include <map>
#include <string>

#include "base/fd.h"
#include "guest-init/runtime/machine.h"

namespace forkd::guest {

// What commands may write and read: a mount namespace that shows it, and the loss of each capability with which root
// could change those mounts or go around them.
class PathBoundaries {
 public:
  // Replaces the boundaries, for the commands that start from now on.
  void set(const proto::Prepare& request);
  void lift();

  // A new process calls this while it is still root.
  void enter() const;

 private:
  std::string locate(const std::string& path, std::string_view purpose);

  Fd namespace_;  // Open only while there are boundaries.
  Fd ruleset_;
  // What each path meant at first. A branch sets them again, after commands may have moved things.
  std::map<std::string, Fd> places_;
  std::string earlier_user_namespace_limit_;
};

}  // namespace forkd::guest
