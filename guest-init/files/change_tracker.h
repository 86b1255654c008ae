#pragma once

#include <map>
#include <string>

#include "guest-init/runtime/event_loop.h"
#include "proto/audit.pb.h"

namespace forkd::guest {

// Notes the paths that change on the guest's disks, through fanotify. It costs nothing until it is started.
class ChangeTracker {
 public:
  explicit ChangeTracker(EventLoop& loop);
  ChangeTracker(const ChangeTracker&) = delete;
  ChangeTracker& operator=(const ChangeTracker&) = delete;
  ~ChangeTracker() { stop(); }

  // Starts to track each disk that is mounted now. Call it again after another has been mounted.
  void start();
  // Forgets what was noted.
  void stop();
  // Returns as many changed paths as fit in one message, and forgets those.
  proto::ChangedPaths take();

 private:
  struct Events {
    uint64_t first = 0;  // The kernel merges those that wait to be read, so even this can have several bits.
    uint64_t all = 0;
  };
  // A folder's file system and file handle, and a name in it. Paths are found only at the end, and so follow the
  // folders that were moved.
  using Place = std::pair<std::string, std::string>;

  void read_events();
  void note(std::string_view event);
  // Returns an empty path if the folder is gone.
  std::string path_of(const std::string& folder) const;

  Fd group_;
  Watch watch_;
  Timer batch_timer_;
  std::map<std::string, std::string> mount_points_;  // By the file system's ID.
  std::map<Place, Events> noted_;
  size_t noted_bytes_ = 0;
  bool overflowed_ = false;
};

}  // namespace forkd::guest
