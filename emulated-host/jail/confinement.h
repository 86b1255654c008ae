#pragma once

#include <string>
#include <vector>

namespace forkd::emulated {

// Paths that do not exist are left out. A folder stands for all below it.
struct AllowedFiles {
  std::vector<std::string> readable;  // These can be run too.
  std::vector<std::string> writable;
};

// Whether confine() can restrict files on this kernel.
bool has_landlock();

// Leaves this single-threaded process, and any program that it becomes, with its descriptors and these files. It has no
// capabilities, and can neither make a socket nor signal or trace another process.
void confine(const AllowedFiles& files);

}  // namespace forkd::emulated
