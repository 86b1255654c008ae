#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>

#include "snapshot/store/snapshot.h"
#include "snapshot/transfer/bundle.h"

namespace forkd::snapshot {
class StoredFile;
}

namespace forkd::transfer {

// The digest of a layer's blob. The first call for a file reads all of it, and throws if it is damaged.
std::string blob_digest_of(snapshot::StoredFile& file, const proto::Layer& layer);
proto::BundledSnapshot bundle_one(const snapshot::Snapshot& stored);

// A stored snapshot and its root, as a bundle and blobs. Every call but bundle() may wait for the disk.
class OutgoingSnapshot {
 public:
  explicit OutgoingSnapshot(std::shared_ptr<const snapshot::Snapshot> stored);

  const std::string& bundle() const { return bundle_; }
  // Up to transfer_piece_bytes of one of the bundle's blobs.
  std::string read(const std::string& digest, uint64_t offset) const;

 private:
  struct Source {
    std::string start;  // All of an index, or the header of a layer.
    int file = -1;      // Holds the rest, at the same offsets.
    uint64_t bytes = 0;
  };

  void add_sources(const snapshot::Snapshot& stored, const proto::BundledSnapshot& bundled);

  std::shared_ptr<const snapshot::Snapshot> stored_;  // Keeps the files open.
  std::string bundle_;
  std::map<std::string, Source> sources_;
};

}  // namespace forkd::transfer
