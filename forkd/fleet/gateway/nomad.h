#pragma once

#include <map>
#include <set>
#include <string>

#include "base/async/task.h"
#include "forkd/fleet/settings.h"

// What a gateway asks of Nomad's HTTP API. The leader must answer: a server that has just started would allow
// a stale read, and list nothing.
namespace forkd::fleet {

// From the IP:PORT of each registered node to Nomad's ID for its machine.
Task<std::map<std::string, std::string>> registered_nodes(const Settings& settings);
// The IDs of the machines that are draining, or otherwise not eligible for work.
Task<std::set<std::string>> ineligible_machines(const Settings& settings);

}  // namespace forkd::fleet
