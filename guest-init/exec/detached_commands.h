#pragma once

#include <deque>
#include <map>
#include <span>
#include <vector>

#include "proto/command.pb.h"

namespace forkd::guest {

class CommandStream;

// The commands that the host can list, attach to and signal.
class DetachedCommands {
 public:
  // Each keeps its status and the tail of its output, for a host that comes late.
  static constexpr size_t max_ended = 16;

  // All three may be repeated.
  void add(uint32_t pid, CommandStream& command);
  void note_ended(uint32_t pid);
  void remove(uint32_t pid);

  // For a scrub. Returns the pages that now hold all that is kept of the commands that have ended.
  std::vector<std::span<std::byte>> set_ended_aside();
  // Undoes that. In a clone, whose snapshot left those pages out, it forgets the commands.
  void take_ended_back();

  CommandStream& find(uint32_t pid) const;
  // As many as fit in one message.
  proto::CommandList list(uint32_t after_pid) const;

 private:
  void evict(uint32_t pid);

  std::map<uint32_t, CommandStream*> commands_;
  std::deque<uint32_t> ended_;
};

// All but what changes while it runs, and the process ID.
proto::DetachedCommand summarise(const proto::Command& command);

}  // namespace forkd::guest
