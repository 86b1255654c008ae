#pragma once

namespace forkd::emulated {

// Turns the initramfs into a system: loads the modules, makes the outer machine's files or a daemon's own the root,
// mounts the kernel's file systems and a writable /tmp over them, and raises the limits.
void set_up_system(bool for_daemon);

void mount_state_disk();
// All that was written is on the outer machine's disk when this returns.
void unmount_state_disk();

}  // namespace forkd::emulated
