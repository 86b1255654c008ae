#pragma once

#include <string>

#include "bench/guest_files.h"
#include "bench/report.h"

namespace forkd::bench {

struct CompareOptions {
  size_t runs = 0;  // Of each row.
  std::string firecracker;
  std::string task;  // A shell command to run in a clone of the guest's project.
};

void compare(const GuestFiles& guest, const CompareOptions& options, Report& report);

}  // namespace forkd::bench
