#pragma once

#include "client/client.h"
#include "tools/forkctl/output/report.h"

namespace forkd::forkctl {

// On a terminal, and unless `once`, it redraws until the process is ended.
void run_top(client::Client& client, bool once, Format format);

}  // namespace forkd::forkctl
