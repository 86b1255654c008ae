#pragma once

#include <string_view>

namespace forkd::guest {

// Loads the initramfs's /modules in the order of their names, and removes them.
void load_boot_modules();

// Has the kernel run this program when it wants a module, because few images have a modprobe.
void become_module_helper();

// Loads a module from /lib/modules, by name or alias. False if there is none, or none would load.
bool load_requested_module(std::string_view request);

}  // namespace forkd::guest
