#pragma once

#include "forkd/sandbox.h"
#include "snapshot/store/store.h"

// What is stored beside a paused sandbox's snapshot.
namespace forkd::daemon {

std::string make_paused_record(const Sandbox& sandbox);

// A record that cannot be read still gives a sandbox, so that it can be seen and removed. Its `end_reason` says why.
SandboxPtr read_paused_record(const snapshot::Store::Pin& pin);

}  // namespace forkd::daemon
