#pragma once

#include "bench/compare/contender.h"

namespace forkd::bench {

// Where the guest finds the project that it is to clone.
constexpr std::string_view project_path = "/srv/project";

// Writes the kernel, both initramfs files and a disk of `source`, or else of the default image. `project` may be empty.
void write_linux_files(const std::string& folder, const std::string& source, const std::string& project);
GuestFiles linux_files_in(const std::string& folder);

}  // namespace forkd::bench
