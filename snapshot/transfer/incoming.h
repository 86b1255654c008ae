#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "snapshot/image/digest.h"
#include "snapshot/transfer/bundle.h"
#include "snapshot/transfer/known_snapshots.h"

namespace forkd::transfer {

// Turns a bundle and its blobs, none of which is trusted, into a stored snapshot. Each file that it writes gets a
// fresh ID. One thread at a time may use it, and none after a failure. If it is dropped, it leaves nothing behind.
class IncomingSnapshot {
 public:
  enum class Take : uint8_t { all, disk };

  // Finds what is here already among the snapshots known to `owner`, who is empty for a public name. `bundle` has
  // passed parse_bundle().
  IncomingSnapshot(snapshot::Store& store, const proto::Bundle& bundle, std::string_view owner, Take take = Take::all);

  // In the order in which they travel.
  const std::vector<ListedBlob>& missing() const { return missing_; }
  // Of the files that it will write.
  uint64_t new_bytes() const { return new_bytes_; }
  // The missing blobs, in order, cut anywhere.
  void receive(std::string_view bytes);
  // The snapshot has no name yet, unless it was here already.
  std::shared_ptr<const snapshot::Snapshot> finish();

 private:
  // A layer that is here already, or one that is put together from pieces.
  struct LocalLayer {
    const proto::BundledLayer* bundled = nullptr;
    std::optional<KnownSnapshots::Match> match;
    proto::Layer layer;
    std::shared_ptr<snapshot::StoredFile> file;
    Fd writable;  // After the claim, so that it closes first.

    bool is_new() const { return !match || match->missing_bytes != 0; }
  };
  // Where a blob goes. The same bytes may be needed in several places.
  struct Destination {
    LocalLayer* layer;
    const proto::LayerPiece* piece;
  };

  void plan(snapshot::Space space);
  void write_piece(const Destination& destination, uint64_t offset, std::string_view bytes);
  void complete(LocalLayer& local);
  std::string make_index(const std::string& id, snapshot::Space space) const;

  snapshot::Store& store_;
  proto::BundledSnapshot bundled_;
  KnownSnapshots known_;
  std::shared_ptr<const snapshot::Snapshot> whole_;  // If it is here already.

  std::list<LocalLayer> layers_;
  std::map<snapshot::Space, std::vector<LocalLayer*>> listed_;  // As the index numbers them.
  std::multimap<std::string, Destination> destinations_;        // These two are by digest.
  std::map<std::string, std::string> indices_;
  std::vector<ListedBlob> missing_;
  uint64_t new_bytes_ = 0;

  size_t arrived_ = 0;
  std::optional<image::Hasher> hasher_;  // These two are of the blob that is arriving.
  uint64_t offset_ = 0;
};

}  // namespace forkd::transfer
