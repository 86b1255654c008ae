#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "snapshot/format/layer.h"
#include "snapshot/image/digest.h"
#include "snapshot/store/record.h"
#include "snapshot/store/store.h"
#include "snapshot/transfer/bundle.h"

namespace forkd::transfer {

// Turns a bundle and its blobs, none of which is trusted, into a stored snapshot. Each file that it writes gets a
// fresh ID. One thread at a time may use it, and none after a failure. If it is dropped, it leaves nothing behind.
class IncomingSnapshot {
 public:
  // Finds what is here already among the snapshots known to `owner`, who is empty for a public name. Nothing else
  // is looked at, since a digest alone must not fetch another's data. `bundle` has passed parse_bundle().
  IncomingSnapshot(snapshot::Store& store, proto::Bundle bundle, std::string_view owner);

  const std::vector<ListedBlob>& missing() const { return missing_; }
  // The missing blobs, in order, cut anywhere.
  void receive(std::string_view bytes);
  // The snapshot has no name yet, unless it was here already.
  std::shared_ptr<const snapshot::Snapshot> finish();

 private:
  using SnapshotPtr = std::shared_ptr<const snapshot::Snapshot>;
  using LayerKey = std::pair<std::string, snapshot::Space>;

  struct LocalLayer {
    proto::Layer layer;
    std::shared_ptr<snapshot::StoredFile> file;  // Null until it is found or begun.
    bool is_new = false;
  };
  // The blob that is arriving. The same bytes may be needed as a layer of both spaces.
  struct Arrival {
    image::Hasher hasher;
    uint64_t bytes = 0;
    std::string header;
    std::vector<std::pair<LocalLayer*, snapshot::LayerWriter>> writers;
  };

  bool is_intact(const snapshot::Record& record, snapshot::Space space, const proto::Layer& layer);
  SnapshotPtr open_if_equal(const snapshot::Record& record, const proto::BundledSnapshot& bundled);
  void find_equal_snapshots();
  void plan(const proto::BundledSnapshot& bundled);
  LocalLayer find_layer(const proto::Blob& blob, snapshot::Space space);

  void begin_blob(const ListedBlob& blob);
  void add_to_blob(const ListedBlob& blob, std::string_view bytes);
  void end_blob(const ListedBlob& blob);

  std::string make_index(const std::string& id, const proto::BundledSnapshot& bundled, snapshot::Space space) const;
  SnapshotPtr store_one(const proto::BundledSnapshot& bundled, const SnapshotPtr& root);

  snapshot::Store& store_;
  proto::Bundle bundle_;
  std::vector<std::shared_ptr<const snapshot::Record>> known_;
  std::map<std::string, bool> intact_;  // By file name.
  SnapshotPtr root_;                    // These two, if they are here already.
  SnapshotPtr whole_;

  std::map<LayerKey, LocalLayer> layers_;
  std::map<std::string, std::string> indices_;  // By digest.
  std::vector<ListedBlob> missing_;
  size_t arrived_ = 0;
  std::optional<Arrival> arrival_;  // After the claims, so that its files close first.
};

}  // namespace forkd::transfer
