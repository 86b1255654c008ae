#include "tests/snapshot/contents.h"

#include <fcntl.h>

#include <catch2/catch.hpp>
#include <cstring>

#include "base/file.h"
#include "snapshot/format/disk_reader.h"
#include "snapshot/store/data_folder.h"

namespace forkd::test {
namespace {

// The fixtures hold these pages, so this must never change.
void fill_page(uint32_t page, uint32_t seed, std::byte* out) {
  uint64_t value = (uint64_t{seed} << 32) + page;
  const size_t random_bytes = seed % 2 == 0 ? page_bytes : 64;
  for (size_t at = 0; at < random_bytes; at += sizeof value) {
    value = (value * 6364136223846793005) + 1442695040888963407;
    const uint64_t word = value ^ (value >> 29);
    std::memcpy(out + at, &word, sizeof word);
  }
  std::memset(out + random_bytes, static_cast<int>(seed), page_bytes - random_bytes);
}

SnapshotPtr write_snapshot(snapshot::Store& store, const SnapshotPtr& parent, const Seeds& memory, const Seeds& disk,
                           const proto::SnapshotDescription& description) {
  snapshot::SnapshotWriter writer(store, parent);
  for (const auto& [page, seed] : memory) writer.add_memory(page, pages_of(memory, page, 1));
  for (const auto& [block, seed] : disk) writer.add_disk(block, pages_of(disk, block, 1));
  return writer.finish(description);
}

bool same_bytes(const Bytes& actual, const Seeds& expected) {
  return text_of(actual) == text_of(pages_of(expected, 0, actual.size() / page_bytes));
}

}  // namespace

Seeds run_of(uint32_t first, uint32_t count, uint32_t seed, uint32_t stride) {
  Seeds seeds;
  for (uint32_t i = 0; i < count; ++i) seeds[first + (i * stride)] = seed;
  return seeds;
}

Seeds operator+(Seeds older, const Seeds& newer) {
  for (const auto& [page, seed] : newer) older[page] = seed;
  return older;
}

Bytes pages_of(const Seeds& seeds, uint32_t first, uint32_t count) {
  Bytes bytes(count * page_bytes);
  for (auto each = seeds.lower_bound(first); each != seeds.end() && each->first < first + count; ++each) {
    if (each->second != 0) fill_page(each->first, each->second, &bytes[(each->first - first) * page_bytes]);
  }
  return bytes;
}

proto::SnapshotDescription describe(uint32_t memory_pages, uint32_t disk_pages) {
  proto::SnapshotDescription description;
  description.mutable_shape()->set_vcpus(1);
  description.mutable_shape()->set_memory_bytes(memory_pages * page_bytes);
  description.set_disk_bytes(disk_pages * page_bytes);
  if (memory_pages != 0) description.set_machine_state("state");
  return description;
}

void add_run(google::protobuf::RepeatedPtrField<proto::PageRun>& runs, uint32_t first, uint32_t count) {
  proto::PageRun& run = *runs.Add();
  run.set_first(first);
  run.set_count(count);
}

Made make_root(snapshot::Store& store, const Seeds& memory, const Seeds& disk, uint32_t pages) {
  return {write_snapshot(store, nullptr, memory, disk, describe(pages)), memory, disk};
}

Made make_child(snapshot::Store& store, const Made& parent, const Seeds& memory, const Seeds& disk) {
  return {write_snapshot(store, parent.snapshot, memory, disk, parent.snapshot->description()), parent.memory + memory,
          parent.disk + disk};
}

Bytes read_memory(const snapshot::Snapshot& snapshot) {
  const snapshot::Index& index = snapshot.index(Space::memory);
  Bytes bytes(index.pages * page_bytes);
  snapshot::ChunkDecoder decoder;
  for (const snapshot::Extent& extent : index.extents) {
    const snapshot::ChunkEntry& chunk = index.chunks[extent.chunk];
    const auto pages = decoder.read(snapshot.layers(Space::memory)[chunk.layer]->open().get(), chunk);
    std::memcpy(&bytes[extent.first * page_bytes], &pages[extent.position * page_bytes], extent.count * page_bytes);
  }
  return bytes;
}

Bytes read_disk(const snapshot::Snapshot& snapshot) {
  std::vector<Fd> layers;
  for (const auto& layer : snapshot.layers(Space::disk)) layers.push_back(layer->open());
  snapshot::DiskReader reader(snapshot.open_disk().sealed_index, std::move(layers));
  Bytes bytes(snapshot.description().disk_bytes(), std::byte{0xff});
  // In pieces that straddle chunks.
  constexpr size_t piece_bytes = 7 * page_bytes;
  for (size_t at = 0; at < bytes.size(); at += piece_bytes) {
    reader.read(at / page_bytes, std::span(bytes).subspan(at, std::min(piece_bytes, bytes.size() - at)));
  }
  return bytes;
}

bool holds(const snapshot::Snapshot& snapshot, const Seeds& memory, const Seeds& disk) {
  return same_bytes(read_memory(snapshot), memory) && same_bytes(read_disk(snapshot), disk);
}

bool holds(const Made& made) {
  return holds(*made.snapshot, made.memory, made.disk);
}

std::string data_path(const TempDir& state, const std::string& name) {
  return state / ("snapshots/data/" + name);
}

std::set<std::string> data_files(snapshot::Store& store, const TempDir& state) {
  // Nothing is ever left for a collection to find.
  CHECK(store.collect_garbage().files == 0);
  const auto names = snapshot::files_in(data_path(state, ""));
  return {names.begin(), names.end()};
}

void flip_byte(const std::string& path, uint64_t offset) {
  const Fd file = open_file(path, O_RDWR);
  std::byte byte{};
  read_at(file.get(), {&byte, 1}, offset, path);
  byte ^= std::byte{0x10};
  write_at(file.get(), {&byte, 1}, offset, path);
}

void flip_page(const TempDir& state, const snapshot::Snapshot& snapshot, uint32_t page) {
  const snapshot::Index& index = snapshot.index(Space::memory);
  const snapshot::ChunkEntry& chunk = index.chunks[snapshot::extents_from(index.extents, page).front().chunk];
  flip_byte(data_path(state, snapshot.layers(Space::memory)[chunk.layer]->name()), chunk.offset + (chunk.size / 2));
}

std::optional<Error> error_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    return error;
  }
  return std::nullopt;
}

bool refuses(ErrorCode code, std::string_view text, const std::function<void()>& action) {
  const auto error = error_of(action);
  if (!error) return false;
  const bool as_expected =
      error->code() == code && std::string_view(error->what()).find(text) != std::string_view::npos;
  if (!as_expected) WARN("error " << static_cast<int>(error->code()) << ": " << error->what());
  return as_expected;
}

}  // namespace forkd::test
