#include "pool/host_memory.h"

#include "base/file.h"
#include "base/memory_gauge.h"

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

HostMemory read_host_memory(const Cgroups& cgroups) {
  // A new gauge each time, since a group has the files of a limit only once its parent passes the controller on.
  const MemoryLevel level = MemoryGauge(cgroups.enclosing_groups()).read();
  return {.total_bytes = level.total_bytes,
          .available_bytes = level.available_bytes,
          .pressure_percent = memory_pressure_percent()};
}

}  // namespace forkd::pool
