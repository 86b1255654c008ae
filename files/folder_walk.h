#pragma once

#include <functional>

#include "files/local_file.h"

namespace forkd::files {

struct WalkEntry {
  Place place;
  std::string path;  // Relative to the root.
  size_t depth;      // 1 for the root's own entries.
  struct stat status;
};

// Visits all that lies below a folder, depth first, without following a link. It holds one open folder for each level
// and nothing else. `visit` returns whether to enter the entry, if that is a folder; `leave` comes after its contents.
// An entry that vanishes meanwhile is passed over.
void walk_folder(Fd root, const std::string& shown, const std::function<bool(const WalkEntry&)>& visit,
                 const std::function<void(const WalkEntry&)>& leave = {});

// Whether this user can list the entry and examine what it holds.
bool can_enter(const Place& place);

}  // namespace forkd::files
