#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "proto/bundle.pb.h"
#include "snapshot/format/index.h"

// The parts of a layer's file that a snapshot reads, and the pieces in which they travel.
namespace forkd::transfer {

// A set of a file's bytes.
class Ranges {
 public:
  // In rising order.
  void add(uint64_t offset, uint64_t bytes);
  bool covers(uint64_t offset, uint64_t bytes) const;
  bool covers(const proto::LayerPiece& piece) const;

  // Cuts them at places that depend only on the length of the file. So a piece in which a child has overwritten
  // nothing is the same blob for it as for its parent. The caller fills in the digests.
  std::vector<proto::LayerPiece> cut(uint64_t file_bytes) const;

 private:
  struct Range {
    uint64_t offset;
    uint64_t end;
  };
  std::vector<Range> ranges_;  // No two touch.
};

Ranges ranges_of(const proto::BundledLayer& layer);

// For each chunk, a bit for each of its pages that the index uses.
std::vector<uint16_t> used_pages(const snapshot::Index& index);
bool is_wholly_used(const snapshot::ChunkEntry& chunk, uint16_t used);
// For each layer, its header and the chunks of which the index uses every page.
std::vector<Ranges> readable_ranges(const snapshot::Index& index);

// Fills the buffer from that offset of a layer's file on.
using LayerReader = std::function<void(uint64_t offset, std::span<std::byte> buffer)>;
// With the blank ID in its header. The descriptor is borrowed.
LayerReader read_without_id(int file);

// Calls visit(offset in the file, bytes) for each stretch of the file that makes up this part of the piece's blob.
void for_each_stretch(const proto::LayerPiece& piece, uint64_t offset, uint64_t bytes,
                      const std::function<void(uint64_t, uint64_t)>& visit);
// Up to transfer_piece_bytes of the piece's blob.
std::string read_piece(const LayerReader& layer, const proto::LayerPiece& piece, uint64_t offset);
std::string digest_of_piece(const LayerReader& layer, const proto::LayerPiece& piece);

}  // namespace forkd::transfer
