#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/error.h"
#include "base/fd.h"
#include "snapshot/store/janitor.h"
#include "snapshot/store/snapshot.h"

namespace forkd::snapshot {

// A file in shared memory that holds a root's pages, or the pages in a child's delta regions, each at its own offset.
// What the file seems to hold proves nothing: a stray touch plants a page of zeros, and so does a huge page. Only the
// record kept here says what is filled.
class Cache {
 public:
  enum class State : uint8_t { absent, reading, filled };

  // Consecutive pages that are alike.
  struct Stretch {
    uint32_t count;
    std::optional<uint32_t> chunk;  // None if they are zero.
  };

  Cache(const Snapshot& snapshot, std::shared_ptr<Janitor> janitor);
  // Takes over the file of an earlier process. Unless that completed it, all is filled again, with the same bytes.
  Cache(const Snapshot& snapshot, std::shared_ptr<Janitor> janitor, Fd read_only_file);
  Cache(const Cache&) = delete;
  Cache& operator=(const Cache&) = delete;
  ~Cache();

  // For any thread.

  int read_only_fd() const { return reader_.get(); }
  bool complete() const { return complete_; }
  // Whether a root's huge blocks are huge pages by now. They become so in the background, once it is complete.
  bool has_huge_pages() const { return huge_pages_->made; }
  // The memory that it took when it was last measured.
  uint64_t bytes() const { return bytes_; }
  void measure();
  void add_user() { ++users_; }
  void remove_user() { --users_; }
  bool used() const { return users_ != 0; }

  // For the server's thread.

  // Works out what belongs in the file, the first time that it is called. The calls below need it.
  void prepare(const Snapshot& snapshot);

  // Chunks are numbered in the order of storage.
  uint32_t chunk_count() const { return chunks_.size(); }
  const ChunkEntry& entry(uint32_t chunk) const { return chunks_[chunk]; }
  const std::shared_ptr<const OpenLayer>& layer_of(uint32_t chunk) const { return layers_[chunks_[chunk].layer]; }
  State state(uint32_t chunk) const { return states_[chunk]; }

  // From `page`, and not beyond `end`.
  Stretch stretch_at(uint32_t page, uint32_t end) const;
  uint32_t filled_pages_at(uint32_t page, uint32_t end) const;
  std::optional<uint32_t> first_unfilled_chunk(uint32_t page, uint32_t end) const;
  void list_absent_chunks(uint32_t page, uint32_t end, std::vector<uint32_t>& out) const;

  void begin_reading(uint32_t chunk) { states_[chunk] = State::reading; }
  void fill(uint32_t chunk, std::span<const std::byte> pages);
  // The chunk is absent again, and the next to need it tries anew. Returns the error to pass on.
  Error give_up(uint32_t chunk, const Error& cause);

 private:
  // Shared with the janitor, which may still work on it when the cache has gone.
  struct HugePages {
    std::vector<uint32_t> blocks;
    std::atomic<bool> made = false;
  };

  static std::shared_ptr<HugePages> huge_pages_for(const Snapshot& snapshot);
  void finish();
  void retire_writer();

  std::string snapshot_id_;
  std::shared_ptr<Janitor> janitor_;
  std::shared_ptr<HugePages> huge_pages_;
  Fd writer_;  // Only until it is complete, like the layers.
  Fd reader_;
  std::atomic<bool> complete_ = false;
  std::atomic<uint64_t> bytes_ = 0;
  std::atomic<uint32_t> users_ = 0;

  bool prepared_ = false;
  OpenLayers layers_;
  std::vector<ChunkEntry> chunks_;
  std::vector<State> states_;
  std::vector<Extent> by_page_;
  std::vector<Extent> by_chunk_;
  uint32_t unfilled_ = 0;
};

}  // namespace forkd::snapshot
