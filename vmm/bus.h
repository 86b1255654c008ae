#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace forkd::vmm {

enum class Access : uint8_t { read, write };

// What answers a vCPU's accesses outside memory. Any vCPU's thread may call.
class Bus {
 public:
  virtual ~Bus() = default;
  virtual void port(Access access, uint16_t number, std::span<std::byte> data) = 0;
  virtual void mmio(Access access, uint64_t address, std::span<std::byte> data) = 0;
  // The guest asked for a reset, or faulted its way into one.
  [[noreturn]] virtual void reset() = 0;
};

}  // namespace forkd::vmm
