#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "client/client.h"
#include "client/open_call.h"

// The calls of proto/transfer.proto. Dropping either object before finish() cancels its call.
namespace forkd::client {

class SnapshotExport {
 public:
  // Returns once the daemon has the digests of all layers, for which it may have to read them.
  SnapshotExport(Client& client, const std::string& snapshot);

  const proto::Snapshot& snapshot() const { return snapshot_; }
  const std::string& bundle() const { return bundle_; }
  // Some of a blob from there on, and never nothing.
  std::string read(const std::string& digest, uint64_t offset);
  void finish();

 private:
  OpenCall call_;
  proto::Snapshot snapshot_;
  std::string bundle_;
};

class SnapshotImport {
 public:
  // Throws if the daemon cannot run the snapshot or has no room for it.
  SnapshotImport(Client& client, const proto::ImportSnapshotRequest& request, std::string bundle);

  // Digests.
  const std::vector<std::string>& missing() const { return missing_; }
  // The missing blobs, in order, cut anywhere.
  void write(std::string_view bytes);
  // Only this points the name at the snapshot.
  proto::Snapshot finish();

 private:
  void flush();

  OpenCall call_;
  std::vector<std::string> missing_;
  std::string unsent_;
};

}  // namespace forkd::client
