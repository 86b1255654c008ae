#include "snapshot/format/index.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <type_traits>

#include "base/error.h"
#include "base/fd.h"
#include "snapshot/format/layer.h"

namespace forkd::snapshot {
namespace {

// The chunk table follows, then the extents.
struct IndexHeader {
  std::array<char, snapshot_id_length> snapshot_id;
  uint16_t space;
  uint16_t layers;
  uint32_t pages;
  uint32_t chunks;
  uint32_t extents;
};

static_assert(sizeof(IndexHeader) == 32 && std::has_unique_object_representations_v<IndexHeader>);
static_assert(sizeof(ChunkEntry) == 24 && std::has_unique_object_representations_v<ChunkEntry>);
static_assert(sizeof(Extent) == 12 && std::has_unique_object_representations_v<Extent>);

bool is_possible(const ChunkEntry& chunk, uint32_t layers) {
  const bool size_fits = chunk.encoding == Encoding::raw ? chunk.size == chunk.pages * page_bytes
                                                         : chunk.encoding == Encoding::zstd && chunk.size > 0 &&
                                                               chunk.size <= max_stored_chunk_bytes;
  return size_fits && chunk.layer < layers && chunk.pages >= 1 && chunk.pages <= max_chunk_pages &&
         chunk.offset >= layer_header_bytes && chunk.offset <= INT64_MAX - max_stored_chunk_bytes;
}

}  // namespace

std::string_view name_of(Space space) {
  return space == Space::memory ? "memory" : "disk";
}

std::span<const Extent> extents_from(std::span<const Extent> extents, uint64_t page) {
  return {std::partition_point(extents.begin(), extents.end(), [&](const Extent& each) { return each.end() <= page; }),
          extents.end()};
}

std::string encode_index(const Index& index) {
  IndexHeader header{.space = static_cast<uint16_t>(index.space),
                     .layers = static_cast<uint16_t>(index.layers),
                     .pages = index.pages,
                     .chunks = static_cast<uint32_t>(index.chunks.size()),
                     .extents = static_cast<uint32_t>(index.extents.size())};
  index.snapshot_id.copy(header.snapshot_id.data(), header.snapshot_id.size());
  return wrap_checked(index_file, cat(text_of(std::as_bytes(std::span(&header, 1))),
                                      text_of(std::as_bytes(index.chunks)), text_of(std::as_bytes(index.extents))));
}

Index view_index(std::string_view bytes, std::string_view what) {
  const std::string_view payload = peek_checked(bytes, index_file, what);
  IndexHeader header{};
  if (payload.size() < sizeof header) fail(ErrorCode::damaged, what, " has no header");
  std::memcpy(&header, payload.data(), sizeof header);
  const size_t extents_at = sizeof header + (header.chunks * sizeof(ChunkEntry));
  if (payload.size() != extents_at + (header.extents * sizeof(Extent)) || header.layers > max_layers ||
      header.space > static_cast<uint16_t>(Space::disk)) {
    fail(ErrorCode::damaged, what, " has an impossible header");
  }
  return {.snapshot_id = payload.substr(0, snapshot_id_length),
          .space = static_cast<Space>(header.space),
          .pages = header.pages,
          .layers = header.layers,
          .chunks = {reinterpret_cast<const ChunkEntry*>(payload.data() + sizeof header), header.chunks},
          .extents = {reinterpret_cast<const Extent*>(payload.data() + extents_at), header.extents}};
}

Index parse_index(std::string_view bytes, std::string_view what) {
  unwrap_checked(bytes, index_file, what);
  const Index index = view_index(bytes, what);
  for (const ChunkEntry& chunk : index.chunks) {
    if (!is_possible(chunk, index.layers)) fail(ErrorCode::damaged, what, " lists an impossible chunk");
  }
  uint64_t reached = 0;
  for (const Extent& extent : index.extents) {
    const uint64_t end = uint64_t{extent.first} + extent.count;
    if (extent.first < reached || extent.count == 0 || end > index.pages || extent.chunk >= index.chunks.size() ||
        extent.position + extent.count > index.chunks[extent.chunk].pages) {
      fail(ErrorCode::damaged, what, " has an impossible entry for page ", extent.first);
    }
    reached = end;
  }
  return index;
}

}  // namespace forkd::snapshot
