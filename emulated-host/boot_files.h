#pragma once

#include <map>
#include <string>

#include "base/fd.h"
#include "emulated-host/job.h"

// What QEMU boots, as files in memory. All is unpacked here in a tenth of a second, which saves the emulated processor
// two seconds and leaves no cache to go stale. `kernel_dir` is a folder that tools/fetch-kernel made.
namespace forkd::emulated {

// The ELF kernel inside the folder's bzImage.
Fd unpack_kernel(const std::string& kernel_dir);

// The path on this machine of each file, by its path on the emulated host.
using FileCopies = std::map<std::string, std::string>;

Fd make_initramfs(const std::string& kernel_dir, const Job& job, const FileCopies& daemon_files);

}  // namespace forkd::emulated
