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
  // Replaces them, for the commands that start from now on.
  void set(const proto::Prepare& request);
  void lift();

  // In a new process, while it is root.
  void enter() const;

 private:
  std::string locate(const std::string& path, std::string_view purpose);

  Fd namespace_;  // If there are any.
  Fd ruleset_;
  // What each path meant at first. A branch sets them again, after commands may have moved things.
  std::map<std::string, Fd> places_;
  std::string earlier_user_namespace_limit_;
};

}  // namespace forkd::guest
