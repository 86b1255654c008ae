#pragma once

#include <sys/ioctl.h>

#include <array>
#include <cstdint>

#include "base/kvm_abi.h"

// KVM_PRE_FAULT_MEMORY came with Linux 6.11, after Debian 12's headers. It needs nested paging.
namespace forkd::vmm {

struct PreFaultMemory {
  uint64_t gpa = 0;
  uint64_t size = 0;
  uint64_t flags = 0;
  std::array<uint64_t, 5> padding{};
};

constexpr int kvm_cap_pre_fault_memory = 236;
constexpr uint32_t kvm_pre_fault_memory = _IOWR(KVMIO, 0xd5, PreFaultMemory);

}  // namespace forkd::vmm
