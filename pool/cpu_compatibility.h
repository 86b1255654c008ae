#pragma once

#include <optional>
#include <string>

#include "proto/machine.pb.h"

namespace forkd::pool {

// Why a guest that has seen the CPU `saved` cannot carry on on `host`, if it cannot.
std::optional<std::string> cpu_mismatch(const proto::CpuModel& saved, const proto::CpuModel& host, bool tsc_scaling);

}  // namespace forkd::pool
