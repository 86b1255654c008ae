#pragma once

#include <unistd.h>

#include "base/error.h"
#include "base/fd.h"
#include "base/units.h"
#include "proto/vmm.pb.h"
#include "vmm/devices/disk.h"

namespace forkd::vmm {

// A volume's blocks, as they lie in its file. The descriptor carries the daemon's lock on that file, which thus ends
// only when nothing can write through it any more.
class VolumeDisk final : public Disk {
 public:
  // Of a spare disk that has no volume, and so no blocks.
  VolumeDisk() = default;
  VolumeDisk(Fd file, const proto::VolumeDisk& place)
      : file_(std::move(file)), offset_(place.offset()), writable_(!place.read_only()) {}

  bool writable() const override { return writable_; }
  void read(uint32_t first_block, std::span<std::byte> blocks) override {
    read_at(file_.get(), blocks, offset_ + first_block * page_bytes, "a volume");
  }
  void write(uint32_t first_block, std::span<const std::byte> blocks) override {
    write_at(file_.get(), blocks, offset_ + first_block * page_bytes, "a volume");
  }
  void flush() override {
    if (writable_) check(::fdatasync(file_.get()), "sync a volume");
  }

 private:
  Fd file_;
  uint64_t offset_ = 0;
  bool writable_ = false;
};

}  // namespace forkd::vmm
