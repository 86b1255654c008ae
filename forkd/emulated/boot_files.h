#pragma once

#include <string>

#include "base/fd.h"
#include "forkd/emulated/job.h"

// What QEMU boots, as files in memory. All is unpacked here in a tenth of a second, which saves the emulated processor
// two seconds and leaves no cache to go stale. `kernel_dir` is a folder that tools/fetch-kernel made.
namespace forkd::emulated {

// The ELF kernel inside the folder's bzImage.
Fd unpack_kernel(const std::string& kernel_dir);

Fd make_initramfs(const std::string& kernel_dir, const Job& job);

}  // namespace forkd::emulated
