#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace forkd::vmm {

// What is behind a block device. Transfers are of whole blocks, inside the disk.
class Disk {
 public:
  virtual ~Disk() = default;

  virtual bool writable() const { return true; }
  virtual void read(uint32_t first_block, std::span<std::byte> blocks) = 0;
  // If this throws, each block holds its old or its new contents.
  virtual void write(uint32_t first_block, std::span<const std::byte> blocks) = 0;
  // Makes all earlier writes durable, if the disk outlives the VM.
  virtual void flush() {}
};

}  // namespace forkd::vmm
