#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "client/volumes.h"

struct ZSTD_CCtx_s;

// A volume as one stream, which docs/volumes.md specifies. Neither end seeks, so it can be a pipe.
namespace forkd::forkctl {

class VolumeArchiveWriter {
 public:
  VolumeArchiveWriter(int file, uint64_t size_bytes);

  // Offsets rise, and what is left out is zero.
  void add(uint64_t offset, std::string_view bytes);
  void finish();

 private:
  void fill_to(uint64_t offset);
  void compress(std::string_view bytes, bool last);

  int file_;
  uint64_t size_bytes_;
  uint64_t reached_ = 0;
  std::unique_ptr<ZSTD_CCtx_s, size_t (*)(ZSTD_CCtx_s*)> context_;
  std::string buffer_;
};

class VolumeArchiveReader {
 public:
  // Reads the header. `name` is for errors.
  VolumeArchiveReader(int file, std::string name);

  uint64_t size_bytes() const { return size_bytes_; }
  // Passes on all but the blocks of zeros. Returns only if the whole archive was there and passed its check.
  void read(const client::TakeVolumeData& take) const;

 private:
  int file_;
  std::string name_;
  uint64_t size_bytes_ = 0;
};

}  // namespace forkd::forkctl
