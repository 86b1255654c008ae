#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "base/units.h"

namespace forkd::proto {
class CpuNeeds;  // proto/build.pb.h
}

// A snapshot as an OCI artifact: a manifest, a configuration for people and tools, the bundle, and its blobs.
namespace forkd::transfer {

constexpr std::string_view manifest_type = "application/vnd.oci.image.manifest.v1+json";
constexpr std::string_view index_type = "application/vnd.oci.image.index.v1+json";
// What registries accept.
constexpr uint64_t max_manifest_bytes = 4 * mib;

struct Descriptor {
  std::string media_type;
  std::string digest;
  uint64_t bytes = 0;
};

// As in "memory layer 9f86d081884c".
std::string label_of(const Descriptor& blob);

// Takes the next bytes of a blob.
using Sink = std::function<void(std::string_view)>;
// Gives some of a blob from an offset within it on, and never nothing.
using BlobReader = std::function<std::string(uint64_t offset)>;

struct Artifact {
  std::string manifest;
  std::string config;
  // In the order in which they travel: the configuration, the bundle, then indices and layers.
  std::vector<Descriptor> blobs;
};
// It depends on no name, ID or clock, so a snapshot has one digest wherever it is exported.
Artifact make_artifact(std::string_view bundle, const proto::CpuNeeds& cpu);

// A registry or an export file.
class ArtifactSource {
 public:
  ArtifactSource() = default;
  ArtifactSource(const ArtifactSource&) = delete;
  ArtifactSource& operator=(const ArtifactSource&) = delete;
  virtual ~ArtifactSource() = default;

  // Passes on exactly `blob.bytes`, or throws. The digest is for the receiver to check.
  virtual void fetch(const Descriptor& blob, const Sink& sink) = 0;
  // All of a small blob, with its digest checked.
  std::string fetch_whole(const Descriptor& blob);
  // Comes after the last fetch. A file checks the blobs that nobody needed too, so that an import tests a backup.
  virtual void check_rest() {}
};

// Throws, saying what it is instead, unless the manifest is a snapshot's. `what` names it in errors.
std::string fetch_bundle(ArtifactSource& source, std::string_view manifest, std::string_view what);
// Its indices and layers.
std::vector<Descriptor> describe_blobs(std::string_view bundle);
// Those with these digests, in that order.
std::vector<Descriptor> describe_blobs(std::string_view bundle, const std::vector<std::string>& digests);

}  // namespace forkd::transfer
