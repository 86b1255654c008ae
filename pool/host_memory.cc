#include "pool/host_memory.h"

#include "base/file.h"
#include "base/proc_fields.h"
#include "base/units.h"

namespace forkd::pool {
namespace {

// Zero on a kernel without pressure stall information.
double memory_pressure_percent() {
  try {
    const std::string text = read_file("/proc/pressure/memory");
    return std::stod(text.substr(text.find('=') + 1));
  } catch (const std::exception&) {
    return 0;
  }
}

}  // namespace

HostMemory read_host_memory(const Cgroups& /*cgroups*/) {
  const std::string meminfo = read_file("/proc/meminfo");
  return {.total_bytes = proc_field(meminfo, "MemTotal") * kib,
          .available_bytes = proc_field(meminfo, "MemAvailable") * kib,
          .pressure_percent = memory_pressure_percent()};
}

}  // namespace forkd::pool
