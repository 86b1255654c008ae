#include "base/memory_gauge.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>

#include "base/error.h"
#include "base/file.h"
#include "base/number.h"
#include "base/proc_fields.h"
#include "base/units.h"

namespace forkd {
namespace {

// Empty if the file is missing, or its group has been removed.
std::string_view start_of(const Fd& file, std::span<char> buffer) {
  const ssize_t size = ::pread(file.get(), buffer.data(), buffer.size(), 0);
  return {buffer.data(), static_cast<size_t>(std::max<ssize_t>(size, 0))};
}

std::optional<uint64_t> number_on_first_line(std::string_view text) {
  return parse_number<uint64_t>(text.substr(0, text.find('\n')));
}

// Cached files, which the kernel drops before it kills. Snapshots' caches are shared memory, and not among them.
uint64_t droppable_bytes(std::string_view counters, bool version_1) {
  uint64_t bytes = 0;
  for (const char* name : {"active_file ", "inactive_file "}) {
    // In version 1, only the totals include the groups below.
    const std::string label = cat(version_1 ? "\ntotal_" : "\n", name);
    const size_t at = counters.find(label);
    if (at != std::string_view::npos) bytes += number_on_first_line(counters.substr(at + label.size())).value_or(0);
  }
  return bytes;
}

}  // namespace

MemoryGauge::MemoryGauge(const std::vector<std::string>& groups) : meminfo_(open_file("/proc/meminfo", O_RDONLY)) {
  for (const std::string& folder : groups) {
    const auto open = [&](const char* name) {
      Fd file(::open(cat(folder, "/", name).c_str(), O_RDONLY | O_CLOEXEC));
      if (!file && errno != ENOENT && errno != EACCES) fail_errno(errno, cat("open ", name, " in ", folder));
      return file;
    };
    Group group{.usage = open("memory.usage_in_bytes"), .counters = open("memory.stat")};
    group.version_1 = static_cast<bool>(group.usage);
    if (!group.version_1) group.usage = open("memory.current");
    for (const char* name : {"memory.max", "memory.high", "memory.limit_in_bytes"}) {
      if (Fd limit = open(name)) group.limits.push_back(std::move(limit));
    }
    if (!group.limits.empty()) groups_.push_back(std::move(group));
  }
}

MemoryLevel MemoryGauge::read() const {
  // All that is wanted is near the start of its file.
  std::array<char, 2 * kib> buffer{};
  const std::string_view meminfo = start_of(meminfo_, buffer);
  const uint64_t host_bytes = proc_field(meminfo, "MemTotal") * kib;
  MemoryLevel level{host_bytes, proc_field(meminfo, "MemAvailable") * kib};
  for (const Group& group : groups_) {
    uint64_t limit = host_bytes;
    for (const Fd& file : group.limits)
      limit = std::min(limit, number_on_first_line(start_of(file, buffer)).value_or(limit));
    if (limit == host_bytes) continue;
    const uint64_t charged = number_on_first_line(start_of(group.usage, buffer)).value_or(0);
    const uint64_t held =
        charged - std::min(charged, droppable_bytes(start_of(group.counters, buffer), group.version_1));
    level.total_bytes = std::min(level.total_bytes, limit);
    level.available_bytes = std::min(level.available_bytes, limit - std::min(limit, held));
  }
  return level;
}

}  // namespace forkd
