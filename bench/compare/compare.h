#pragma once

#include <string>

#include "bench/report.h"

namespace forkd::bench {

struct CompareOptions {
  bool linux_guest = false;
  size_t runs = 0;  // Of each row. Zero leaves it to the guest.
  std::string firecracker;
  std::string image;
  std::string project;  // A Git repository for the guest to clone, and a shell command to run in the clone.
  std::string task;
  std::string files;  // On the emulated host: the folder that write_linux_files() has filled outside.
};

// Whether the comparison has to run on the emulated host.
bool needs_emulated_host(const CompareOptions& options);
// Runs this program there with the same arguments, and returns its exit status.
int compare_on_emulated_host(const CompareOptions& options, std::vector<std::string> arguments);

void compare(const CompareOptions& options, Report& report);

}  // namespace forkd::bench
