#include "snapshot/transfer/layer_ranges.h"

#include <algorithm>
#include <bit>

#include "snapshot/format/layer.h"
#include "snapshot/image/digest.h"
#include "snapshot/transfer/bundle.h"

namespace forkd::transfer {

void Ranges::add(uint64_t offset, uint64_t bytes) {
  if (ranges_.empty() || ranges_.back().end != offset) ranges_.push_back({offset, offset});
  ranges_.back().end += bytes;
}

bool Ranges::covers(uint64_t offset, uint64_t bytes) const {
  const auto found = std::ranges::upper_bound(ranges_, offset, {}, &Range::end);
  return found != ranges_.end() && found->offset <= offset && bytes <= found->end - offset;
}

bool Ranges::covers(const proto::LayerPiece& piece) const {
  return std::ranges::all_of(piece.ranges(), [&](const auto& range) { return covers(range.offset(), range.bytes()); });
}

std::vector<proto::LayerPiece> Ranges::cut(uint64_t file_bytes) const {
  // Smaller pieces are shared more often, and each costs a registry some requests and a manifest a line.
  constexpr uint64_t least_stride = 4 * mib, most_pieces = 256;
  const uint64_t stride = std::max(least_stride, std::bit_ceil((file_bytes / most_pieces) + 1));
  std::vector<proto::LayerPiece> pieces;
  uint64_t piece_end = 0;
  for (const Range& range : ranges_) {
    for (uint64_t offset = range.offset; offset < range.end;) {
      if (offset >= piece_end) pieces.emplace_back();
      piece_end = ((offset / stride) + 1) * stride;
      proto::ByteRange& part = *pieces.back().add_ranges();
      part.set_offset(offset);
      part.set_bytes(std::min(range.end, piece_end) - offset);
      pieces.back().mutable_blob()->set_bytes(pieces.back().blob().bytes() + part.bytes());
      offset += part.bytes();
    }
  }
  return pieces;
}

Ranges ranges_of(const proto::BundledLayer& layer) {
  Ranges ranges;
  for (const proto::LayerPiece& piece : layer.pieces()) {
    for (const proto::ByteRange& range : piece.ranges()) ranges.add(range.offset(), range.bytes());
  }
  return ranges;
}

std::vector<uint16_t> used_pages(const snapshot::Index& index) {
  static_assert(snapshot::max_chunk_pages <= 16);
  std::vector<uint16_t> used(index.chunks.size());
  for (const snapshot::Extent& extent : index.extents) {
    used[extent.chunk] |= ((1U << extent.count) - 1) << extent.position;
  }
  return used;
}

bool is_wholly_used(const snapshot::ChunkEntry& chunk, uint16_t used) {
  return std::popcount(used) == chunk.pages;
}

std::vector<Ranges> readable_ranges(const snapshot::Index& index) {
  std::vector<Ranges> layers(index.layers);
  for (Ranges& ranges : layers) ranges.add(0, snapshot::layer_header_bytes);
  const std::vector<uint16_t> used = used_pages(index);
  for (size_t i = 0; i < used.size(); ++i) {
    const snapshot::ChunkEntry& chunk = index.chunks[i];
    if (is_wholly_used(chunk, used[i])) layers[chunk.layer].add(chunk.offset, chunk.size);
  }
  return layers;
}

LayerReader read_without_id(int file) {
  return [file](uint64_t offset, std::span<std::byte> buffer) {
    read_at(file, buffer, offset, "a layer");
    if (offset >= snapshot::layer_header_bytes) return;
    snapshot::layer_header(blank_id).copy(reinterpret_cast<char*>(buffer.data()), buffer.size(), offset);
  };
}

void for_each_stretch(const proto::LayerPiece& piece, uint64_t offset, uint64_t bytes,
                      const std::function<void(uint64_t, uint64_t)>& visit) {
  for (const proto::ByteRange& range : piece.ranges()) {
    if (bytes == 0) return;
    const uint64_t skipped = std::min(offset, range.bytes()), taken = std::min(bytes, range.bytes() - skipped);
    if (taken != 0) visit(range.offset() + skipped, taken);
    offset -= skipped;
    bytes -= taken;
  }
}

std::string read_piece(const LayerReader& layer, const proto::LayerPiece& piece, uint64_t offset) {
  std::string bytes(std::min<uint64_t>(transfer_piece_bytes, piece.blob().bytes() - offset), '\0');
  std::span rest = std::as_writable_bytes(std::span(bytes));
  for_each_stretch(piece, offset, bytes.size(), [&](uint64_t place, uint64_t count) {
    layer(place, rest.first(count));
    rest = rest.subspan(count);
  });
  return bytes;
}

std::string digest_of_piece(const LayerReader& layer, const proto::LayerPiece& piece) {
  image::Hasher hasher;
  for (uint64_t offset = 0; offset < piece.blob().bytes(); offset += transfer_piece_bytes) {
    hasher.add(read_piece(layer, piece, offset));
  }
  return std::move(hasher).finish();
}

}  // namespace forkd::transfer
