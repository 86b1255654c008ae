#pragma once

#include <optional>
#include <string>

#include "proto/build.pb.h"
#include "proto/machine.pb.h"

namespace forkd::pool {

// Why a guest that has seen the CPU `saved` cannot carry on on `host`, if it cannot.
std::optional<std::string> cpu_mismatch(const proto::CpuModel& saved, const proto::CpuModel& host, bool tsc_scaling);

// What cpu_mismatch() asks of a host. Each feature is a CPUID register and its bits, as in "7.0:EBX=0x219c07a9".
proto::CpuNeeds cpu_needs(const proto::CpuModel& saved);

}  // namespace forkd::pool
