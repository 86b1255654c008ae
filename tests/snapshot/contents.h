#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/error.h"
#include "snapshot/store/snapshot_writer.h"
#include "snapshot/store/store.h"
#include "tests/support/temp_dir.h"

// Made-up snapshots, with a model of what each must hold.
namespace forkd::test {

using snapshot::Space;
using SnapshotPtr = std::shared_ptr<const snapshot::Snapshot>;
using Bytes = std::vector<std::byte>;

// A seed for each page. Seed 0 gives zeros, an odd one a page that compresses, and an even one a page that does not.
using Seeds = std::map<uint32_t, uint32_t>;
Seeds run_of(uint32_t first, uint32_t count, uint32_t seed, uint32_t stride = 1);
Seeds operator+(Seeds older, const Seeds& newer);
Bytes pages_of(const Seeds& seeds, uint32_t first, uint32_t count);

struct Made {
  SnapshotPtr snapshot;
  Seeds memory;
  Seeds disk;
};

constexpr uint32_t small_pages = 512;

proto::SnapshotDescription describe(uint32_t memory_pages, uint32_t disk_pages = small_pages);
void add_run(google::protobuf::RepeatedPtrField<proto::PageRun>& runs, uint32_t first, uint32_t count);
Made make_root(snapshot::Store& store, const Seeds& memory, const Seeds& disk = {}, uint32_t pages = small_pages);
Made make_child(snapshot::Store& store, const Made& parent, const Seeds& memory, const Seeds& disk = {});

// Reads all of the memory through its index, and all of the disk through a DiskReader.
Bytes read_memory(const snapshot::Snapshot& snapshot);
Bytes read_disk(const snapshot::Snapshot& snapshot);
bool holds(const snapshot::Snapshot& snapshot, const Seeds& memory, const Seeds& disk);
bool holds(const Made& made);

std::string data_path(const TempDir& state, const std::string& name);
// Once the removals that are under way have ended.
std::set<std::string> data_files(snapshot::Store& store, const TempDir& state);
void flip_byte(const std::string& path, uint64_t offset);
// Flips a byte in the chunk that holds this page of memory.
void flip_page(const TempDir& state, const snapshot::Snapshot& snapshot, uint32_t page);

std::optional<Error> error_of(const std::function<void()>& action);
// Whether `action` throws that code, with a message that has `text` in it.
bool refuses(ErrorCode code, std::string_view text, const std::function<void()>& action);

}  // namespace forkd::test
