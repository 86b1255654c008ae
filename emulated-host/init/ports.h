#pragma once

#include <string>

#include "base/fd.h"

// The emulated host's ends of its virtio serial ports.
namespace forkd::emulated {

// Waits until the port exists and the outside is connected to it.
Fd open_port(int number);

// Mounts the outer machine's files on `folder`, and starts the thread that passes FUSE requests to the files port.
void mount_outer_files(const std::string& folder);

}  // namespace forkd::emulated
