#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "snapshot/format/layer.h"

namespace forkd::transfer {

// A layer that exists only in transit. It has the pages that a snapshot still reads of chunks that cannot travel as
// they are. It keeps none of them in memory, and compresses them again when they are read.
class RemnantLayer {
 public:
  // Adds a chunk with those pages of `stored` whose bits are set in `used`. The descriptor is borrowed, and the caller
  // fills in the entry's layer number.
  snapshot::ChunkEntry add(int file, const snapshot::ChunkEntry& stored, uint16_t used);

  bool empty() const { return remnants_.empty(); }
  uint64_t bytes() const { return bytes_; }
  void read(uint64_t offset, std::span<std::byte> buffer);

 private:
  struct Remnant {
    uint64_t offset;
    int file;
    snapshot::ChunkEntry stored;
    uint16_t used;
  };

  // The result lasts until the next call.
  snapshot::EncodedChunk encode(const Remnant& remnant);

  std::vector<Remnant> remnants_;
  uint64_t bytes_ = snapshot::layer_header_bytes;
  snapshot::ChunkDecoder decoder_;
  snapshot::ChunkEncoder encoder_;
  std::vector<std::byte> pages_;
};

}  // namespace forkd::transfer
