#pragma once

#include <string>
#include <vector>

#include "tools/builder/recipe.h"

// A key is 64 hexadecimal digits, and covers all that decides a disk's contents: each has the one before it in it.
namespace forkd::builder {

// Of the disk that the first step starts from. `origin` is the source's fingerprint or the parent's ID. It reads
// the folder `modules`, unless that is empty.
std::string base_key(std::string_view origin, uint64_t disk_bytes, std::string_view kernel_digest,
                     std::string_view kernel_release, const std::string& modules);

// Of the disk after the step. It reads what the step copies. Secrets count by name only, and a timeout not at all.
std::string step_key(std::string_view previous_key, const Step& step);

}  // namespace forkd::builder
