#pragma once

#include <string>

namespace forkd::test {

// How a host names the feature below.
constexpr const char* unknown_cpu_feature = "CPUID 1:ECX bit 16";

// Rewrites a snapshot's manifest, as if its CPU had had a feature that none has.
void require_unknown_cpu_feature(const std::string& manifest_path);

}  // namespace forkd::test
