#include <catch2/catch.hpp>
#include <filesystem>

#include "base/file.h"
#include "proto/api.pb.h"
#include "snapshot/format/disk_reader.h"
#include "snapshot/format/layer.h"
#include "tests/snapshot/contents.h"

namespace forkd::test {

using namespace snapshot;

TEST_CASE("a chunk is compressed only if that makes it smaller, and decodes to its pages") {
  const uint32_t seed = GENERATE(1, 2);
  const uint32_t count = GENERATE(1, 16);
  const Bytes pages = pages_of(run_of(0, count, seed), 0, count);
  ChunkEncoder encoder;
  const EncodedChunk chunk = encoder.encode(pages);
  CHECK((chunk.encoding == Encoding::zstd) == (seed == 1));
  const ChunkEntry entry{
      layer_header_bytes,          hash_chunk(chunk.bytes), static_cast<uint32_t>(chunk.bytes.size()), 0,
      static_cast<uint8_t>(count), chunk.encoding};
  ChunkDecoder decoder;
  CHECK(std::ranges::equal(decoder.decode(entry, chunk.bytes), pages));
  CHECK(is_frame_of(encoder.compress(pages), count));
}

TEST_CASE("a page with any one byte set is not zero") {
  Bytes page(page_bytes);
  CHECK(is_zero(page));
  page[GENERATE(0, 1, 2048, 4095)] = std::byte{1};
  CHECK_FALSE(is_zero(page));
}

TEST_CASE("a checked file notices each flipped byte and each cut, and tells a newer version from damage") {
  constexpr FileType type{"testtest", 3};
  const TempDir folder;
  const std::string path = folder / "file";
  CHECK(refuses(ErrorCode::not_found, path, [&] { read_checked_file(path, type); }));
  write_checked_file(path, {type.magic, 2}, "payload");
  CHECK(read_checked_file(path, type).payload == "payload");
  CHECK(read_checked_file(path, type).version == 2);

  const std::string bytes = read_file(path);
  for (size_t at = 0; at < bytes.size(); ++at) {
    std::string flipped = bytes;
    flipped[at] ^= 4;
    CHECK(refuses(ErrorCode::damaged, "it ", [&] { unwrap_checked(flipped, type, "it"); }));
    CHECK(refuses(ErrorCode::damaged, "it ", [&] { unwrap_checked(bytes.substr(0, at), type, "it"); }));
  }
  write_checked_file(path, {type.magic, 4}, "payload");
  CHECK(refuses(ErrorCode::unsupported, "format version 4", [&] { read_checked_file(path, type); }));
}

TEST_CASE("an index with a valid checksum and impossible entries is refused") {
  std::vector<ChunkEntry> chunks{{layer_header_bytes, 0, 100, 0, 4, Encoding::zstd}};
  std::vector<Extent> extents{{0, 0, 2, 0}, {8, 0, 2, 2}};
  const auto parse = [&] {
    parse_index(encode_index({"0123456789abcdef", Space::disk, 10, 1, chunks, extents}), "it");
  };
  CHECK_NOTHROW(parse());

  const std::vector<std::function<void()>> mistakes{
      [&] { chunks[0].layer = 1; },
      [&] { chunks[0].pages = 17; },
      [&] { chunks[0].size = 1 << 20; },
      [&] { chunks[0].offset = UINT64_MAX; },
      [&] { chunks[0].encoding = Encoding::raw; },
      [&] { extents[1].chunk = 1; },
      [&] { extents[1].first = 1; },
      [&] { extents[1].first = 9; },
      [&] { extents[1].first = UINT32_MAX; },
      [&] { extents[1].position = 3; },
      [&] { extents[1].count = 0; },
  };
  mistakes.at(GENERATE(range(0, 11)))();
  CHECK(refuses(ErrorCode::damaged, "impossible", parse));
}

TEST_CASE("a disk reader fills part of a block, and refuses to pass the end of the disk") {
  const TempDir state;
  Store store(state.path());
  const Made made = make_root(store, {}, run_of(small_pages - 3, 3, 2));
  const OpenDisk disk = made.snapshot->open_disk();
  const std::vector<int>& descriptors = disk.descriptors;
  std::vector<Fd> layers;
  layers.push_back(duplicate(descriptors[1]));
  DiskReader reader(duplicate(descriptors[0]), std::move(layers));

  Bytes out(page_bytes + 512);
  reader.read(small_pages - 4, out);
  CHECK(std::ranges::equal(out, std::span<const std::byte>(pages_of(made.disk, small_pages - 4, 2)).first(out.size())));
  CHECK(refuses(ErrorCode::invalid_argument, made.snapshot->id(), [&] { reader.read(small_pages - 1, out); }));
  CHECK(refuses(ErrorCode::invalid_argument, made.snapshot->id(), [&] { reader.read(UINT64_MAX, out); }));
  for (const int descriptor : descriptors) CHECK_THROWS_AS(write_at(descriptor, out, 0, "it"), Error);
}

namespace {

Made fixture_root() {
  return {nullptr, run_of(0, 40, 1) + run_of(300, 3, 3, 5), run_of(2, 20, 5)};
}

// The page of seed 2 is the only one in its chunk, which is therefore raw.
Made fixture_changes() {
  return {nullptr, run_of(5, 2, 7) + run_of(20, 1, 0), run_of(3, 1, 2) + run_of(4, 1, 0)};
}

}  // namespace

TEST_CASE("a state folder of format version 1 still opens") {
  const TempDir state;
  std::filesystem::copy(FORKD_SNAPSHOT_FIXTURES "/v1", state.path(), std::filesystem::copy_options::recursive);
  Store store(state.path());
  const Made root = fixture_root();
  const Made changes = fixture_changes();

  CHECK_NOTHROW(store.verify("fixture"));
  CHECK(store.inspect("fixture").format_version() == 1);
  const auto child = store.resolve("fixture");
  CHECK(child->description().machine_state() == "state");
  CHECK(holds(*child, root.memory + changes.memory, root.disk + changes.disk));
  REQUIRE(store.pins().size() == 1);
  CHECK(store.pins()[0].record == "record");
  CHECK(store.pins()[0].snapshot_id == child->id());
  CHECK(store.rollback("fixture") == child->root());
  CHECK(holds(*child->root(), root.memory, root.disk));
}

// Run this once for each new format version, and commit the folder.
TEST_CASE("write the fixture of this format version", "[.write-fixture]") {
  const std::string path = cat(FORKD_SNAPSHOT_FIXTURES "/v", format_version);
  REQUIRE_FALSE(std::filesystem::exists(path));
  Store store(path);
  const Made root = make_root(store, fixture_root().memory, fixture_root().disk);
  const Made child = make_child(store, root, fixture_changes().memory, fixture_changes().disk);
  store.tag(root.snapshot, "fixture");
  store.tag(child.snapshot, "fixture");
  store.pin("paused", child.snapshot, "record");
}

}  // namespace forkd::test
