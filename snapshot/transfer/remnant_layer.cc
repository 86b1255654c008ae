#include "snapshot/transfer/remnant_layer.h"

#include <algorithm>

#include "snapshot/transfer/bundle.h"

namespace forkd::transfer {

snapshot::EncodedChunk RemnantLayer::encode(const Remnant& remnant) {
  const std::span<const std::byte> all = decoder_.read(remnant.file, remnant.stored);
  pages_.clear();
  for (uint32_t position = 0; position < remnant.stored.pages; ++position) {
    if ((remnant.used & (1U << position)) == 0) continue;
    const auto page = all.subspan(position * page_bytes, page_bytes);
    pages_.insert(pages_.end(), page.begin(), page.end());
  }
  return encoder_.encode(pages_);
}

snapshot::ChunkEntry RemnantLayer::add(int file, const snapshot::ChunkEntry& stored, uint16_t used) {
  remnants_.push_back({bytes_, file, stored, used});
  const snapshot::EncodedChunk chunk = encode(remnants_.back());
  bytes_ += chunk.bytes.size();
  return {.offset = remnants_.back().offset,
          .hash = snapshot::hash_chunk(chunk.bytes),
          .size = static_cast<uint32_t>(chunk.bytes.size()),
          .pages = static_cast<uint8_t>(chunk.pages),
          .encoding = chunk.encoding};
}

void RemnantLayer::read(uint64_t offset, std::span<std::byte> buffer) {
  const auto take = [&](std::span<const std::byte> part, uint64_t part_offset) {
    const auto rest = part.subspan(offset - part_offset);
    const size_t count = std::min(rest.size(), buffer.size());
    std::copy_n(rest.begin(), count, buffer.begin());
    buffer = buffer.subspan(count);
    offset += count;
  };
  if (offset < snapshot::layer_header_bytes) take(bytes_of(snapshot::layer_header(blank_id)), 0);
  while (!buffer.empty()) {
    const Remnant& remnant = *std::prev(std::ranges::upper_bound(remnants_, offset, {}, &Remnant::offset));
    take(encode(remnant).bytes, remnant.offset);
  }
}

}  // namespace forkd::transfer
