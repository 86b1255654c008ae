// A root and its child, both as files in a state folder and as a bundle that a client sends. The harness works out
// every checksum and digest, so that what they guard is reached.
#include <filesystem>
#include <future>
#include <set>

#include "base/file.h"
#include "proto/api.pb.h"
#include "snapshot/format/disk_reader.h"
#include "snapshot/store/page_server.h"
#include "snapshot/store/snapshot_writer.h"
#include "snapshot/transfer/incoming.h"
#include "tests/fuzz/script.h"
#include "tests/fuzz/snapshot_files.h"
#include "tests/fuzz/target.h"
#include "tests/support/temp_dir.h"

namespace forkd::fuzz {
namespace stored {
namespace {

using snapshot::Space;
using SnapshotPtr = std::shared_ptr<const snapshot::Snapshot>;

// Without caches or regions.
std::string page_of(const snapshot::Snapshot& opened, Space space, uint32_t page) {
  const snapshot::Index& index = opened.index(space);
  for (const snapshot::Extent& extent : index.extents) {
    if (page < extent.first || page >= extent.end()) continue;
    const snapshot::ChunkEntry& chunk = index.chunks[extent.chunk];
    static snapshot::ChunkDecoder decoder;
    const auto pages = decoder.read(opened.layers(space).at(chunk.layer)->open().get(), chunk);
    return std::string(text_of(pages.subspan((extent.position + page - extent.first) * page_bytes, page_bytes)));
  }
  std::string zeros(page_bytes, '\0');
  return zeros;
}

// Those on both sides of each edge of an extent, the root's included.
std::set<uint32_t> telling_pages(const snapshot::Snapshot& opened, Space space) {
  std::set<uint32_t> pages;
  for (const snapshot::Snapshot* each : {&opened, opened.root().get()}) {
    if (each == nullptr) continue;
    for (const snapshot::Extent& extent : each->index(space).extents) {
      pages.insert({extent.first - 1, extent.first, extent.end() - 1, extent.end()});
    }
  }
  pages.erase(pages.lower_bound(opened.index(space).pages), pages.end());
  return pages;
}

void check_disk(const snapshot::Snapshot& opened) {
  std::vector<Fd> layers;
  for (const auto& layer : opened.layers(snapshot::Space::disk)) layers.push_back(layer->open());
  snapshot::DiskReader reader(opened.open_disk().sealed_index, std::move(layers));
  std::string block(page_bytes, '\0');
  for (const uint32_t page : telling_pages(opened, Space::disk)) {
    reader.read(page, std::as_writable_bytes(std::span(block)));
    require(block == page_of(opened, Space::disk, page), "a guest reads block ", page, " as the index has it");
  }
}

void check_memory(const SnapshotPtr& opened) {
  if (!opened->has_memory()) return;
  snapshot::PageServer server({.use_io_uring = false});
  const auto image = server.acquire(opened, "fuzz");
  const auto outcome = std::make_shared<std::promise<std::optional<ErrorCode>>>();
  image->when_complete([outcome](const std::exception_ptr& failure) {
    try {
      if (failure) std::rethrow_exception(failure);
      outcome->set_value({});
    } catch (const Error& error) {
      outcome->set_value(error.code());
    }
  });
  if (const auto code = outcome->get_future().get()) fail(*code, "the page server could not fill the image");

  const std::set<uint32_t> pages = telling_pages(*opened, Space::memory);
  uint32_t reached = 0;
  for (const proto::MemoryRegion& region : image->regions()) {
    require(region.pages().first() == reached, "regions follow each other");
    auto page = pages.lower_bound(reached);
    reached += region.pages().count();
    for (; page != pages.end() && *page < reached; ++page) {
      std::string seen(page_bytes, '\0');
      const auto into = std::as_writable_bytes(std::span(seen));
      if (region.has_file()) read_at(image->files()[region.file()], into, *page * page_bytes, "a cache");
      require(seen == page_of(*opened, Space::memory, *page), "a guest reads page ", *page, " as the index has it");
    }
  }
  require(reached == opened->index(Space::memory).pages, "regions cover all of memory");
}

void use(snapshot::Store& store, const SnapshotPtr& opened) {
  check_disk(*opened);
  check_memory(opened);
  const SnapshotPtr twin = snapshot::SnapshotWriter::repack(store, opened, opened->description());
  for (const Space space : snapshot::both_spaces) {
    for (const uint32_t page : telling_pages(*opened, space)) {
      require(page_of(*twin, space, page) == page_of(*opened, space, page), "repacking keeps page ", page);
    }
  }
}

void open_from_folder(const Script& script, const std::string& state_dir) {
  const std::string name = write_state_folder(script, state_dir);
  snapshot::Store store(state_dir);
  for (const proto::Snapshot& listed : store.list()) {
    require(proto::Snapshot().ParseFromString(listed.SerializeAsString()), "a client can read the listing");
  }
  const std::initializer_list<ErrorCode> refusals{ErrorCode::damaged, ErrorCode::unsupported};
  const bool verified = succeeds(refusals, [&] { store.verify(name); });
  SnapshotPtr opened;
  if (!succeeds(refusals, [&] { opened = store.resolve(name); })) return;
  const bool root_verified = !opened->root() || succeeds(refusals, [&] { store.verify(opened->root()->id()); });
  require(succeeds(refusals, [&] { use(store, opened); }) || !verified || !root_verified, "what verifies can be read");
}

void import_bundle(const Script& script, const std::string& state_dir) {
  const BundleFiles files = make_bundle(script);
  snapshot::Store store(state_dir);
  SnapshotPtr imported;
  const auto receive = [&] {
    transfer::IncomingSnapshot incoming(store, transfer::parse_bundle(files.bundle), "");
    for (const transfer::ListedBlob& blob : incoming.missing()) {
      if (files.blobs.contains(blob.digest)) incoming.receive(files.blobs.at(blob.digest));
    }
    imported = incoming.finish();
  };
  if (succeeds({ErrorCode::damaged, ErrorCode::unsupported, ErrorCode::invalid_argument}, receive)) {
    // Nothing that was let in may turn out to be damaged.
    store.verify(imported->id());
    use(store, imported);
  } else {
    store.folder().wait_for_removals();
    require(std::filesystem::is_empty(store.folder().path()), "a refused bundle leaves no file");
  }
}

void run(std::string_view input) {
  const Script script(input);
  const test::TempDir folder;
  (script.number(as_bundle) ? import_bundle : open_from_folder)(script, folder.path());
}

std::vector<std::string> seeds() {
  const auto stored_chunk = [](uint32_t pages, char first) {
    std::string bytes;
    for (uint32_t page = 0; page < pages; ++page) bytes.append(page_bytes, static_cast<char>(first + page));
    return step(stored_bytes, text_of(snapshot::ChunkEncoder().compress(bytes_of(bytes)))) + step(page_count, pages);
  };
  const auto extent_of = [](uint32_t first, uint32_t count, uint32_t number, uint32_t within) {
    return step(extent, step(first_page, first) + step(page_count, count) + step(chunk_number, number) +
                            step(position, within));
  };
  proto::SnapshotDescription shape;
  shape.mutable_shape()->set_memory_bytes(mib);
  shape.mutable_shape()->mutable_cpu()->add_cpuid()->set_function(1);
  shape.set_disk_bytes(mib);
  shape.set_machine_state("state");
  shape.mutable_working_set()->add_fork_reads()->set_count(9);
  const std::string described = step(description, shape.SerializeAsString());

  const std::string roots = step(chunk, stored_chunk(4, 'a')) + extent_of(2, 4, 0, 0);
  const std::string childs = step(chunk, stored_chunk(4, 'a') + step(layer_number, 0)) +
                             step(chunk, stored_chunk(2, 'x')) + step(chunk, step(page_count, 1)) +
                             extent_of(2, 1, 0, 0) + extent_of(3, 2, 1, 0) + extent_of(200, 1, 2, 0);
  const std::string alone = step(snapshot_of, described + step(memory, roots) + step(disk, roots));
  const std::string family = alone + step(snapshot_of, described + step(memory, childs) + step(disk, childs));
  const std::string damaged = family + step(patch, step(file_number, 1) + step(position, 30) + step(stored_bytes, "x"));
  const std::string bundled = step(as_bundle);
  return {alone, family, damaged, alone + bundled, family + bundled, damaged + bundled};
}

}  // namespace
}  // namespace stored

const Target snapshot_target{"snapshot", stored::run, stored::seeds};

}  // namespace forkd::fuzz
