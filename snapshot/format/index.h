#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "snapshot/format/checked_file.h"
#include "snapshot/format/chunk.h"

// An index says, for each page of a snapshot's memory or disk, which chunk holds it. It is flat: it covers what the
// snapshot inherits too. A page that it does not list is zero.
namespace forkd::snapshot {

constexpr FileType index_file{"forkdIDX", format_version};
constexpr size_t snapshot_id_length = 16;

// Of memory and of disk, each. A VMM gets a descriptor for every disk layer in one message.
constexpr size_t max_layers = 128;

enum class Space : uint8_t { memory = 0, disk = 1 };
std::string_view name_of(Space space);

// Consecutive pages that lie next to each other in one chunk.
struct Extent {
  uint32_t first;
  uint32_t chunk;
  uint16_t count;
  uint16_t position;  // Of the first page, within the chunk.

  uint32_t end() const { return first + count; }
  // The part from page `from` up to page `to`.
  Extent slice(uint32_t from, uint32_t to) const {
    return {from, chunk, static_cast<uint16_t>(to - from), static_cast<uint16_t>(position + (from - first))};
  }
};

// The tail of sorted `extents`, from the first one that ends after `page`.
std::span<const Extent> extents_from(std::span<const Extent> extents, uint64_t page);

// Borrows all that it points to.
struct Index {
  std::string_view snapshot_id;
  Space space = Space::memory;
  uint32_t pages = 0;  // The size of the memory or disk.
  uint32_t layers = 0;
  std::span<const ChunkEntry> chunks;
  std::span<const Extent> extents;  // Sorted and disjoint.
};

std::string encode_index(const Index& index);

// Checks the checksum and every entry. `bytes` is aligned to 8, and `what` names it in errors.
Index parse_index(std::string_view bytes, std::string_view what);
// For bytes that have passed parse_index(): takes constant time and touches only the first page.
Index view_index(std::string_view bytes, std::string_view what);

}  // namespace forkd::snapshot
