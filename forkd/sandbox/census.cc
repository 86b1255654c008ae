#include "forkd/sandbox/census.h"

namespace forkd::daemon {

Census take_census(const Directory& directory) {
  Census census;
  for (const SandboxPtr& sandbox : directory.all()) {
    const auto known = sandbox->summary.lock();
    if (!known->vm) continue;
    census.push_back({sandbox, *known->vm, known->usage, known->pause_bytes(), known->last_active,
                      known->tied_to_connection, known->disk_held});
  }
  return census;
}

uint64_t bytes_to_pause_all(const Census& census) {
  uint64_t bytes = 0, most_written_bytes = 0;
  for (const Running& each : census) {
    if (each.tied_to_connection) continue;
    // What a guest has written to its disk is there twice only until its pause has ended.
    bytes += each.pause_bytes - each.usage.disk_bytes;
    most_written_bytes = std::max(most_written_bytes, each.usage.disk_bytes);
  }
  return bytes + most_written_bytes;
}

}  // namespace forkd::daemon
