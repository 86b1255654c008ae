#include "guest-init/detached_commands.h"

#include <algorithm>
#include <chrono>

#include "base/error.h"
#include "guest-init/command_stream.h"

namespace forkd::guest {
namespace {

constexpr size_t max_text_bytes = 256;
constexpr int max_listed = 48;
static_assert(max_listed * (2 * max_text_bytes + 64) <= data_chunk_bytes);

}  // namespace

void DetachedCommands::add(uint32_t pid, CommandStream& command) {
  // The number of one that has ended can be used again.
  if (const auto found = commands_.find(pid); found != commands_.end() && found->second != &command) evict(pid);
  commands_[pid] = &command;
}

void DetachedCommands::note_ended(uint32_t pid) {
  if (std::ranges::find(ended_, pid) != ended_.end()) return;
  ended_.push_back(pid);
  if (ended_.size() > max_ended) evict(ended_.front());
}

void DetachedCommands::remove(uint32_t pid) {
  commands_.erase(pid);
  std::erase(ended_, pid);
}

void DetachedCommands::evict(uint32_t pid) {
  CommandStream& command = find(pid);
  remove(pid);
  command.on_evicted();
}

CommandStream& DetachedCommands::find(uint32_t pid) const {
  const auto found = commands_.find(pid);
  if (found == commands_.end()) {
    fail(ErrorCode::not_found, "no detached command has the process ID ", pid, "; `forkctl ps` lists them");
  }
  return *found->second;
}

proto::CommandList DetachedCommands::list(uint32_t after_pid) const {
  proto::CommandList list;
  auto next = commands_.upper_bound(after_pid);
  for (; next != commands_.end() && list.commands_size() < max_listed; ++next) {
    *list.add_commands() = next->second->describe();
  }
  list.set_more(next != commands_.end());
  return list;
}

proto::DetachedCommand summarise(const proto::Command& command) {
  std::string line;
  for (const std::string& word : command.argv()) {
    if (line.size() < max_text_bytes) line += cat(line.empty() ? "" : " ", word.substr(0, max_text_bytes));
  }
  proto::DetachedCommand summary;
  summary.set_command_line(line.substr(0, max_text_bytes));
  summary.set_user(command.user().empty() ? "root" : command.user().substr(0, max_text_bytes));
  summary.set_started_unix_ns(std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count());
  summary.set_terminal(command.has_terminal());
  return summary;
}

}  // namespace forkd::guest
