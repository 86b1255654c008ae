#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>

#include "snapshot/store/snapshot.h"
#include "snapshot/transfer/bundle.h"
#include "snapshot/transfer/layer_ranges.h"

namespace forkd::transfer {

// A stored snapshot as a bundle and blobs, which hold no page that it cannot read. Every call but bundle() may wait
// for the disk, and one thread at a time may make them.
class OutgoingSnapshot {
 public:
  // Reads all of the snapshot's layers, and throws if one is damaged.
  explicit OutgoingSnapshot(std::shared_ptr<const snapshot::Snapshot> stored);

  const std::string& bundle() const { return bundle_; }
  // Up to transfer_piece_bytes of one of the bundle's blobs.
  std::string read(const std::string& digest, uint64_t offset) const;

 private:
  struct Source {
    LayerReader file;
    proto::LayerPiece piece;
  };

  proto::BundledSpace bundle_space(snapshot::Space space);
  proto::BundledLayer bundle_layer(const LayerReader& file, uint64_t bytes, const Ranges& ranges, bool own);
  proto::Blob bundle_index(const snapshot::Index& index);

  std::shared_ptr<const snapshot::Snapshot> stored_;
  snapshot::OpenLayers open_layers_;  // For the sources.
  std::string bundle_;
  std::map<std::string, Source> sources_;
};

}  // namespace forkd::transfer
