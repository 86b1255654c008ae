#pragma once

#include <string>
#include <vector>

namespace forkd::image {

// The modules that a guest needs to reach its disk and the host, as paths within `modules_folder` (a kernel's
// lib/modules/RELEASE, after depmod). Each comes after those that it depends on. Built-in drivers are left out.
std::vector<std::string> boot_modules(const std::string& modules_folder);

// Holds /init, /dev/console and /modules/NN-name.ko. An empty `modules_folder` means that all is built in.
std::string make_initramfs(const std::string& init_program, const std::string& modules_folder);

}  // namespace forkd::image
