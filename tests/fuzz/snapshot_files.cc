#include "tests/fuzz/snapshot_files.h"

#include <fcntl.h>

#include <filesystem>

#include "base/file.h"
#include "snapshot/format/layer.h"
#include "snapshot/image/digest.h"
#include "snapshot/store/record.h"
#include "snapshot/transfer/bundle.h"

namespace forkd::fuzz::stored {
namespace {

using snapshot::Space;

constexpr std::array<std::string_view, 2> ids{"00000000000000aa", "00000000000000bb"};

// Numbers the files as they are made, and applies the patches to each.
class Patcher {
 public:
  explicit Patcher(const Script& script) : patches_(script.all(patch)) {}

  std::string plain(std::string bytes) {
    apply(bytes, false);
    apply(bytes, true);
    ++file_;
    return bytes;
  }

  // For a file that ends with the checksum of the rest.
  std::string checked(std::string bytes) {
    apply(bytes, false);
    const size_t covered = bytes.size() - sizeof(uint64_t);
    const uint64_t checksum = snapshot::hash_chunk(bytes_of(bytes).first(covered));
    std::memcpy(&bytes[covered], &checksum, sizeof checksum);
    apply(bytes, true);
    ++file_;
    return bytes;
  }

 private:
  void apply(std::string& bytes, bool sealed) const {
    for (const std::string_view text : patches_) {
      const Script change(text);
      if (change.number(file_number) != file_ || change.number(breaks_checksum).has_value() != sealed) continue;
      const size_t at = change.number(position).value_or(0) % (bytes.size() + 1);
      bytes.replace(at, change.bytes(stored_bytes).size(), change.bytes(stored_bytes));
      if (sealed && change.bytes(stored_bytes).empty()) bytes.resize(at);
    }
  }

  std::vector<std::string_view> patches_;
  uint64_t file_ = 0;
};

// Adds the snapshot's own layer to `layers`, and returns its index.
std::string make_space(const Script& space, snapshot::Index index, std::vector<std::string>& layers, Patcher& patcher) {
  std::string own = snapshot::layer_header(index.snapshot_id);
  std::vector<snapshot::ChunkEntry> chunks;
  for (const std::string_view text : space.all(chunk)) {
    const Script part(text);
    const auto pages = static_cast<uint8_t>(part.number(page_count).value_or(1));
    const bool raw = part.bytes(stored_bytes).empty();
    const std::string bytes = raw ? std::string(pages % 4 * page_bytes, static_cast<char>('A' + chunks.size()))
                                  : std::string(part.bytes(stored_bytes));
    const uint64_t layer = part.number(layer_number).value_or(layers.size());
    chunks.push_back(
        {.offset = part.number(position).value_or(layer < layers.size() ? layers[layer].find(bytes) : own.size()),
         .size = static_cast<uint32_t>(part.number(stored_size).value_or(bytes.size())),
         .layer = static_cast<uint16_t>(layer),
         .pages = pages,
         .encoding = static_cast<snapshot::Encoding>(part.number(encoding).value_or(raw ? 0 : 1))});
    if (layer >= layers.size()) own += bytes;
  }
  layers.push_back(patcher.plain(own));
  for (snapshot::ChunkEntry& each : chunks) {
    if (each.layer >= layers.size() || each.offset > layers[each.layer].size()) continue;
    each.hash = snapshot::hash_chunk(bytes_of(std::string_view(layers[each.layer]).substr(each.offset, each.size)));
  }

  std::vector<snapshot::Extent> extents;
  for (const std::string_view text : space.all(extent)) {
    const Script part(text);
    extents.push_back({.first = static_cast<uint32_t>(part.number(first_page).value_or(0)),
                       .chunk = static_cast<uint32_t>(part.number(chunk_number).value_or(0)),
                       .count = static_cast<uint16_t>(part.number(page_count).value_or(1)),
                       .position = static_cast<uint16_t>(part.number(position).value_or(0))});
  }
  index.layers = layers.size();
  index.chunks = chunks;
  index.extents = extents;
  return patcher.checked(encode_index(index));
}

struct MadeSnapshot {
  proto::SnapshotDescription described;
  std::map<Space, std::string> indices;
  std::map<Space, std::vector<std::string>> layers;  // The root's first.
  std::string more;
};

std::vector<MadeSnapshot> make_snapshots(const Script& script, bool blank_ids, Patcher& patcher) {
  std::vector<MadeSnapshot> all;
  for (const std::string_view text : script.all(snapshot_of)) {
    if (all.size() == ids.size()) break;
    const Script parts(text);
    MadeSnapshot made{.more = std::string(parts.bytes(more_manifest))};
    if (!made.described.ParseFromString(std::string(parts.bytes(description)))) made.described.Clear();
    if (!all.empty()) made.layers = all.back().layers;
    for (const Space space : snapshot::both_spaces) {
      const snapshot::Index index{.snapshot_id = blank_ids ? transfer::blank_id : ids.at(all.size()),
                                  .space = space,
                                  .pages = snapshot::pages_of(made.described, space)};
      const Script its_parts(parts.bytes(space == Space::memory ? memory : disk));
      made.indices[space] = make_space(its_parts, index, made.layers[space], patcher);
    }
    all.push_back(std::move(made));
  }
  return all;
}

}  // namespace

std::string write_state_folder(const Script& script, const std::string& state_dir) {
  for (const char* folder : {"/snapshots/data", "/snapshots/refs"})
    std::filesystem::create_directories(state_dir + folder);
  const auto write = [&](std::string_view folder, std::string_view name, std::string_view bytes) {
    const std::string path = cat(state_dir, "/snapshots/", folder, "/", name);
    write_all(open_file(path, O_WRONLY | O_CREAT).get(), bytes_of(bytes), path);
  };
  Patcher patcher(script);
  proto::Reference reference;
  reference.set_key("fuzzed:latest");
  for (const MadeSnapshot& made : make_snapshots(script, false, patcher)) {
    proto::Manifest manifest;
    manifest.set_id(std::string(ids.at(reference.snapshot_ids_size())));
    if (manifest.id() != ids.front()) manifest.set_root_id(std::string(ids.front()));
    *manifest.mutable_description() = made.described;
    for (const auto& [space, layers] : made.layers) {
      write("data", index_name(manifest.id(), space), made.indices.at(space));
      write("data", layer_name(manifest.id(), space), layers.back());
      for (size_t number = 0; number < layers.size(); ++number) {
        proto::Layer& listed = space == Space::memory ? *manifest.add_memory_layers() : *manifest.add_disk_layers();
        listed.set_id(std::string(ids.at(number)));
        listed.set_bytes(layers[number].size());
        listed.set_hash(snapshot::hash_chunk(bytes_of(layers[number])));
        listed.set_own(listed.id() == manifest.id());
      }
    }
    write("data", snapshot::manifest_name(manifest.id()),
          patcher.checked(wrap_checked(snapshot::manifest_file, manifest.SerializeAsString() + made.more)));
    reference.add_snapshot_ids(manifest.id());
  }
  std::reverse(reference.mutable_snapshot_ids()->begin(), reference.mutable_snapshot_ids()->end());
  write("refs", reference.key() + ".name",
        patcher.checked(snapshot::wrap_checked({"forkdREF", snapshot::format_version}, reference.SerializeAsString())));
  return reference.key();
}

BundleFiles make_bundle(const Script& script) {
  BundleFiles files;
  const auto add_blob = [&](proto::Blob& blob, const std::string& bytes) {
    blob.set_digest(image::digest_of(bytes));
    blob.set_bytes(bytes.size());
    files.blobs[blob.digest()] = bytes;
  };
  Patcher patcher(script);
  proto::Bundle bundle;
  const auto snapshots = make_snapshots(script, true, patcher);
  // Only the first version has a root.
  bundle.set_format_version(snapshots.size() > 1 ? 1 : transfer::bundle_version);
  const auto add_layer = [&](proto::BundledLayer& listed, const std::string& layer) {
    if (bundle.format_version() == 1) return add_blob(*listed.mutable_blob(), layer);
    constexpr size_t stride = 100;
    listed.set_bytes(layer.size());
    for (size_t offset = 0; offset < layer.size(); offset += stride + offset) {
      proto::LayerPiece& piece = *listed.add_pieces();
      add_blob(*piece.mutable_blob(), layer.substr(offset, stride + offset));
      piece.add_ranges()->set_offset(offset);
      piece.mutable_ranges(0)->set_bytes(piece.blob().bytes());
    }
  };
  std::string more;
  for (const MadeSnapshot& made : snapshots) {
    if (bundle.has_snapshot()) bundle.mutable_root()->Swap(bundle.mutable_snapshot());
    proto::BundledSnapshot& bundled = *bundle.mutable_snapshot();
    *bundled.mutable_description() = made.described;
    for (const auto& [space, layers] : made.layers) {
      if (snapshot::pages_of(made.described, space) == 0) continue;
      proto::BundledSpace& part = space == Space::memory ? *bundled.mutable_memory() : *bundled.mutable_disk();
      add_blob(*part.mutable_index(), made.indices.at(space));
      for (const std::string& layer : layers) add_layer(*part.add_layers(), layer);
      part.mutable_layers()->rbegin()->set_own(true);
    }
    more += made.more;
  }
  files.bundle = patcher.plain(bundle.SerializeAsString() + more);
  return files;
}

}  // namespace forkd::fuzz::stored
