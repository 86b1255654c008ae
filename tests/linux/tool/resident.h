#pragma once

#include <functional>
#include <string>

// A resident is a process that stays in the guest across snapshots, and says how it fares when asked.
namespace forkd::test {

using Answer = std::function<std::string()>;

// Calls `set_up` in a new background process, and returns that process's first answer.
std::string start_resident(const std::string& name, const std::function<Answer()>& set_up);
std::string ask_resident(const std::string& name);

// Takes this process out of the cgroup that is frozen for a snapshot. A frozen process has its registers in memory
// and no I/O under way, so it would not notice if the VMM lost either.
void keep_running_during_snapshots();

}  // namespace forkd::test
