#pragma once

#include <cstddef>
#include <string>

#include "snapshot/store/page_server_options.h"

namespace forkd::daemon {

struct Settings {
  std::string state_dir;
  std::string socket_path;
  size_t shells_per_shape = 4;
  snapshot::PageServerOptions pages;
  bool emulated = false;
};

}  // namespace forkd::daemon
