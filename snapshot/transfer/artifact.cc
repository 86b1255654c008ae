#include "snapshot/transfer/artifact.h"

#include <algorithm>
#include <array>
#include <boost/json/serialize.hpp>
#include <ctime>

#include "base/error.h"
#include "snapshot/image/digest.h"
#include "snapshot/image/json_fields.h"
#include "snapshot/transfer/bundle.h"

namespace forkd::transfer {
namespace {

namespace json = boost::json;

constexpr std::string_view type_prefix = "application/vnd.forkd.snapshot.";
constexpr std::string_view artifact_type = "application/vnd.forkd.snapshot.v1";
constexpr std::string_view config_type = "application/vnd.forkd.snapshot.config.v1+json";
constexpr std::string_view bundle_type = "application/vnd.forkd.snapshot.bundle.v1+protobuf";

Descriptor describe_listed(const ListedBlob& blob) {
  const std::string_view kind = blob.kind == ListedBlob::Kind::index ? "index.v1" : "layer.v2";
  return {cat(type_prefix, name_of(blob.space), "-", kind), blob.digest, blob.bytes};
}

Descriptor describe_contents(std::string_view type, std::string_view contents) {
  return {std::string(type), image::digest_of(contents), contents.size()};
}

json::object descriptor_json(const Descriptor& blob) {
  return {{"mediaType", blob.media_type}, {"digest", blob.digest}, {"size", blob.bytes}};
}

std::string rfc3339(uint64_t unix_ns) {
  const auto seconds = static_cast<time_t>(unix_ns / 1'000'000'000);
  tm parts{};
  std::array<char, 32> text{};
  return {text.data(), std::strftime(text.data(), text.size(), "%FT%TZ", ::gmtime_r(&seconds, &parts))};
}

json::object make_config(const proto::SnapshotDescription& description, const proto::CpuNeeds& cpu) {
  const proto::BuildRecord& build = description.build();
  json::object config{
      {"formatVersion", bundle_version},
      {"created", rfc3339(description.created_unix_ns())},
      {"architecture", "amd64"},
      {"os", "linux"},
      {"vcpus", description.shape().vcpus()},
      {"memoryBytes", description.shape().memory_bytes()},
      {"diskBytes", description.disk_bytes()},
      {"diskOnly", description.machine_state().empty()},
      {"agentProtocolVersion", description.agent_protocol_version()},
      {"source", description.source()},
      {"sourceDigest", build.source_digest()},
      {"recipe", build.recipe()},
      {"kernel", json::object{{"release", build.kernel_release()},
                              {"digest", build.kernel_digest()},
                              {"arguments", build.kernel_arguments()}}},
  };
  if (!description.machine_state().empty()) {
    config["cpu"] = json::object{{"vendor", cpu.vendor()},
                                 {"features", json::array(cpu.features().begin(), cpu.features().end())},
                                 {"physicalAddressBits", cpu.physical_address_bits()},
                                 {"tscKhz", cpu.tsc_khz()}};
  }
  return config;
}

json::object make_annotations(const proto::SnapshotDescription& description, const proto::CpuNeeds& cpu) {
  json::object annotations{{"org.opencontainers.image.created", rfc3339(description.created_unix_ns())}};
  const auto add = [&](std::string_view key, const std::string& value) {
    if (!value.empty()) annotations[cat("vnd.forkd.snapshot.", key)] = value;
  };
  const proto::BuildRecord& build = description.build();
  add("format-version", cat(bundle_version));
  add("source", description.source());
  add("source.digest", build.source_digest());
  add("recipe.digest", build.recipe().empty() ? "" : image::digest_of(build.recipe()));
  add("kernel.release", build.kernel_release());
  add("kernel.digest", build.kernel_digest());
  if (description.machine_state().empty()) return annotations;
  std::string features;
  for (const std::string& feature : cpu.features()) features += cat(features.empty() ? "" : ",", feature);
  add("cpu.vendor", cpu.vendor());
  add("cpu.features", features);
  add("cpu.physical-address-bits", cat(cpu.physical_address_bits()));
  add("cpu.tsc-khz", cat(cpu.tsc_khz()));
  return annotations;
}

void require_snapshot_manifest(const Json& manifest, std::string_view what) {
  const std::string type = text_member(member(manifest, "config"), "mediaType");
  if (type == config_type) return;
  if (type.starts_with(type_prefix)) {
    fail(ErrorCode::unsupported, what, " is a snapshot of another format version (", printable(type),
         "): upgrade forkd");
  }
  if (type.find("image") != std::string::npos || !list_member(manifest, "manifests").empty()) {
    fail(ErrorCode::invalid_argument, what,
         " is a container image, not a snapshot; make one of it with `forkctl build NAME --from SOURCE`");
  }
  fail(ErrorCode::invalid_argument, what, " is not a forkd snapshot");
}

}  // namespace

std::string label_of(const Descriptor& blob) {
  constexpr size_t shown_digits = 12;
  std::string kind = "blob";
  if (blob.media_type == manifest_type) kind = "manifest";
  if (blob.media_type.starts_with(type_prefix)) kind = blob.media_type.substr(type_prefix.size());
  kind = kind.substr(0, kind.find('.'));
  std::ranges::replace(kind, '-', ' ');
  return cat(kind, " ", blob.digest.substr(blob.digest.find(':') + 1, shown_digits));
}

Artifact make_artifact(std::string_view bundle, const proto::CpuNeeds& cpu) {
  const proto::Bundle parsed = parse_bundle(bundle);
  const proto::SnapshotDescription& description = parsed.snapshot().description();
  Artifact artifact{.config = json::serialize(make_config(description, cpu))};
  artifact.blobs = {describe_contents(config_type, artifact.config), describe_contents(bundle_type, bundle)};
  for (const ListedBlob& blob : list_blobs(parsed)) artifact.blobs.push_back(describe_listed(blob));

  json::array layers;
  for (const Descriptor& blob : std::span(artifact.blobs).subspan(1)) layers.emplace_back(descriptor_json(blob));
  artifact.manifest = json::serialize(json::object{{"schemaVersion", 2},
                                                   {"mediaType", manifest_type},
                                                   {"artifactType", artifact_type},
                                                   {"config", descriptor_json(artifact.blobs.front())},
                                                   {"layers", layers},
                                                   {"annotations", make_annotations(description, cpu)}});
  return artifact;
}

std::string ArtifactSource::fetch_whole(const Descriptor& blob) {
  std::string contents;
  fetch(blob, [&](std::string_view bytes) { contents += bytes; });
  require_unchanged(cat("the ", label_of(blob)), image::digest_of(contents), blob.digest);
  return contents;
}

std::string fetch_bundle(ArtifactSource& source, std::string_view manifest, std::string_view what) {
  const Json parsed = parse_or_null(manifest);
  require_snapshot_manifest(parsed, what);
  for (const Json& layer : list_member(parsed, "layers")) {
    if (text_member(layer, "mediaType") != bundle_type) continue;
    const std::string digest = text_member(layer, "digest");
    const int64_t* size = member(layer, "size").if_int64();
    if (!is_sha256(digest) || size == nullptr || *size <= 0 || std::cmp_greater(*size, max_bundle_bytes)) break;
    return source.fetch_whole({std::string(bundle_type), digest, static_cast<uint64_t>(*size)});
  }
  fail(ErrorCode::damaged, "the manifest of ", what, " lists no valid bundle");
}

std::vector<Descriptor> describe_blobs(std::string_view bundle) {
  std::vector<Descriptor> blobs;
  for (const ListedBlob& blob : list_blobs(parse_bundle(bundle))) blobs.push_back(describe_listed(blob));
  return blobs;
}

std::vector<Descriptor> describe_blobs(std::string_view bundle, const std::vector<std::string>& digests) {
  const std::vector<Descriptor> listed = describe_blobs(bundle);
  std::vector<Descriptor> blobs;
  for (const std::string& digest : digests) {
    const auto found = std::ranges::find(listed, digest, &Descriptor::digest);
    if (found == listed.end()) fail(ErrorCode::internal, "the bundle has no blob ", printable(digest));
    blobs.push_back(*found);
  }
  return blobs;
}

}  // namespace forkd::transfer
