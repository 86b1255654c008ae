#include "snapshot/transfer/incoming.h"

#include <algorithm>

#include "base/random.h"
#include "snapshot/transfer/outgoing.h"

namespace forkd::transfer {
namespace {

using snapshot::both_spaces;
using snapshot::Space;

// Beyond what parse_index() checks, an index must be as the store writes them: no stored byte serves twice. That
// bounds the work of checking and of loading it by the size of its layers.
void check_against_layers(const snapshot::Index& index, const proto::BundledSpace& part, std::string_view what) {
  std::pair<uint16_t, uint64_t> reached{0, 0};
  for (const snapshot::ChunkEntry& chunk : index.chunks) {
    if (std::pair(chunk.layer, chunk.offset) < reached ||
        chunk.offset + chunk.size > part.layers(chunk.layer).blob().bytes()) {
      fail(ErrorCode::damaged, what, " lists a chunk that overlaps another or lies beyond its layer");
    }
    reached = {chunk.layer, chunk.offset + chunk.size};
  }
  std::vector<uint32_t> used_pages(index.chunks.size());
  for (const snapshot::Extent& extent : index.extents) {
    used_pages[extent.chunk] += extent.count;
    if (used_pages[extent.chunk] > index.chunks[extent.chunk].pages) {
      fail(ErrorCode::damaged, what, " uses a stored page twice");
    }
  }
}

// Damage here is no reason to refuse what arrives: that is how it gets mended.
template <typename Step>
bool passes_checks(Step step) {
  try {
    step();
    return true;
  } catch (const Error& error) {
    if (error.code() != ErrorCode::damaged && error.code() != ErrorCode::unsupported) throw;
    return false;
  }
}

}  // namespace

IncomingSnapshot::IncomingSnapshot(snapshot::Store& store, proto::Bundle bundle, std::string_view owner)
    : store_(store), bundle_(std::move(bundle)), known_(store.records_known_to(owner)) {
  find_equal_snapshots();
  // Pages are shared in RAM only if they come from the root's very files, so those are preferred to equal ones.
  if (root_) known_.insert(known_.begin(), root_->record());
  if (bundle_.has_root() && !root_) plan(bundle_.root());
  if (!whole_) plan(bundle_.snapshot());
  known_.clear();

  for (ListedBlob& blob : list_blobs(bundle_)) {
    const auto lacks_layer = [&](Space space) {
      const auto found = layers_.find({blob.digest, space});
      return found != layers_.end() && !found->second.file;
    };
    if (indices_.contains(blob.digest) || std::ranges::any_of(both_spaces, lacks_layer)) {
      missing_.push_back(std::move(blob));
    }
  }
}

bool IncomingSnapshot::is_intact(const snapshot::Record& record, Space space, const proto::Layer& layer) {
  const auto file = record.file(layer_name(layer.id(), space));
  const auto [verdict, added] = intact_.try_emplace(file->name());
  if (added) {
    verdict->second = passes_checks([&] {
      // Working out a digest checks the file, but one from earlier says nothing about the file today.
      if (file->blob_digest.lock()->empty()) {
        blob_digest_of(*file, layer);
      } else {
        snapshot::verify_layer(file->open().get(), {layer.bytes(), layer.hash()}, file->name());
      }
    });
  }
  return verdict->second;
}

IncomingSnapshot::SnapshotPtr IncomingSnapshot::open_if_equal(const snapshot::Record& record,
                                                              const proto::BundledSnapshot& bundled) {
  const proto::SnapshotDescription& description = record.manifest.description();
  const auto space_is_intact = [&](Space space) {
    return std::ranges::all_of(record.layers(space),
                               [&](const proto::Layer& layer) { return is_intact(record, space, layer); });
  };
  SnapshotPtr found;
  if (!record.status.lock()->problem.empty()) return nullptr;
  // The cheapest first.
  const bool equal = description.created_unix_ns() == bundled.description().created_unix_ns() &&
                     serialize_stably(description) == serialize_stably(bundled.description()) &&
                     std::ranges::all_of(both_spaces, space_is_intact) &&
                     passes_checks([&] { found = store_.resolve(record.manifest.id()); }) &&
                     serialize_stably(bundle_one(*found)) == serialize_stably(bundled);
  return equal ? found : nullptr;
}

void IncomingSnapshot::find_equal_snapshots() {
  // There may be several copies of the root. One that has the snapshot itself as a child is the best.
  for (const auto& record : known_) {
    if (whole_ || (record->root != nullptr) != bundle_.has_root()) continue;
    const SnapshotPtr found = open_if_equal(*record, bundle_.snapshot());
    if (found && record->root) root_ = open_if_equal(*record->root, bundle_.root());
    if (root_ || !record->root) whole_ = found;
  }
  for (const auto& record : known_) {
    if (root_ || !bundle_.has_root()) return;
    if (record->manifest.root_id().empty()) root_ = open_if_equal(*record, bundle_.root());
  }
}

void IncomingSnapshot::plan(const proto::BundledSnapshot& bundled) {
  for (const Space space : both_spaces) {
    const proto::BundledSpace& part = space_of(bundled, space);
    if (part.has_index()) indices_.try_emplace(part.index().digest());
    for (const proto::BundledLayer& layer : part.layers()) {
      const auto [local, added] = layers_.try_emplace({layer.blob().digest(), space});
      if (added) local->second = find_layer(layer.blob(), space);
    }
  }
}

IncomingSnapshot::LocalLayer IncomingSnapshot::find_layer(const proto::Blob& blob, Space space) {
  for (const auto& record : known_) {
    for (const proto::Layer& layer : record->layers(space)) {
      if (layer.bytes() != blob.bytes() || !is_intact(*record, space, layer)) continue;
      auto file = record->file(layer_name(layer.id(), space));
      if (blob_digest_of(*file, layer) == blob.digest()) return {.layer = layer, .file = std::move(file)};
    }
  }
  return {};
}

void IncomingSnapshot::receive(std::string_view bytes) {
  while (!bytes.empty()) {
    if (arrived_ == missing_.size()) fail(ErrorCode::invalid_argument, "more data came than the missing blobs hold");
    const ListedBlob& blob = missing_[arrived_];
    if (!arrival_) begin_blob(blob);
    const std::string_view piece = bytes.substr(0, blob.bytes - arrival_->bytes);
    bytes.remove_prefix(piece.size());
    add_to_blob(blob, piece);
    if (arrival_->bytes == blob.bytes) end_blob(blob);
  }
}

void IncomingSnapshot::begin_blob(const ListedBlob& blob) {
  arrival_ = Arrival{.hasher = image::Hasher()};
  for (const Space space : both_spaces) {
    const auto found = layers_.find({blob.digest, space});
    if (found == layers_.end() || found->second.file) continue;
    LocalLayer& local = found->second;
    local.is_new = true;
    local.layer.set_id(random_id());
    local.file = store_.folder().claim(layer_name(local.layer.id(), space));
    arrival_->writers.emplace_back(&local,
                                   snapshot::LayerWriter(local.file->create(), local.layer.id(), local.file->path()));
  }
}

void IncomingSnapshot::add_to_blob(const ListedBlob& blob, std::string_view bytes) {
  arrival_->hasher.add(bytes);
  arrival_->bytes += bytes.size();
  if (const auto index = indices_.find(blob.digest); index != indices_.end()) index->second += bytes;
  // A writer has put a header with the local ID in place of this one.
  const std::string_view header = bytes.substr(0, snapshot::layer_header_bytes - arrival_->header.size());
  arrival_->header += header;
  for (auto& [local, writer] : arrival_->writers) writer.append_bytes(bytes.substr(header.size()));
}

void IncomingSnapshot::end_blob(const ListedBlob& blob) {
  require_unchanged(cat("a blob of the snapshot's ", name_of(blob.space)), std::move(arrival_->hasher).finish(),
                    blob.digest);
  for (auto& [local, writer] : arrival_->writers) {
    const std::string what = cat("the layer ", blob.digest);
    snapshot::check_layer_header(arrival_->header, what);
    if (arrival_->header != snapshot::layer_header(blank_id)) fail(ErrorCode::damaged, what, " holds an ID");
    const snapshot::LayerDigest written = writer.finish();
    local->layer.set_bytes(written.bytes);
    local->layer.set_hash(written.hash);
    *local->file->blob_digest.lock() = blob.digest;
  }
  arrival_.reset();
  ++arrived_;
}

std::string IncomingSnapshot::make_index(const std::string& id, const proto::BundledSnapshot& bundled,
                                         Space space) const {
  const proto::BundledSpace& part = space_of(bundled, space);
  if (!part.has_index()) return snapshot::encode_index({.snapshot_id = id, .space = space});

  const std::string what = cat("the ", name_of(space), " index ", part.index().digest());
  snapshot::Index index = snapshot::parse_index(indices_.at(part.index().digest()), what);
  if (index.snapshot_id != blank_id || index.space != space || index.pages != pages_of(bundled.description(), space) ||
      index.layers != static_cast<uint32_t>(part.layers_size())) {
    fail(ErrorCode::damaged, what, " does not belong to this snapshot");
  }
  check_against_layers(index, part, what);

  std::vector<Fd> new_layers;
  for (const proto::BundledLayer& layer : part.layers()) {
    const LocalLayer& local = layers_.at({layer.blob().digest(), space});
    new_layers.push_back(local.is_new ? local.file->open() : Fd());
  }
  snapshot::ChunkDecoder decoder;
  for (const snapshot::ChunkEntry& chunk : index.chunks) {
    try {
      if (new_layers[chunk.layer]) decoder.read(new_layers[chunk.layer].get(), chunk);
    } catch (const Error& error) {
      fail(error.code(), "the layer ", part.layers(chunk.layer).blob().digest(), " is damaged: ", error.what());
    }
  }
  index.snapshot_id = id;
  return snapshot::encode_index(index);
}

IncomingSnapshot::SnapshotPtr IncomingSnapshot::store_one(const proto::BundledSnapshot& bundled,
                                                          const SnapshotPtr& root) {
  proto::Manifest manifest;
  manifest.set_id(random_id());
  *manifest.mutable_description() = bundled.description();
  std::vector<std::shared_ptr<snapshot::StoredFile>> claims;
  for (const Space space : both_spaces) {
    const std::string index = make_index(manifest.id(), bundled, space);
    const auto& file = claims.emplace_back(store_.folder().claim(index_name(manifest.id(), space)));
    write_all(file->create().get(), bytes_of(index), file->path());
    for (const proto::BundledLayer& layer : space_of(bundled, space).layers()) {
      proto::Layer& listed = space == Space::memory ? *manifest.add_memory_layers() : *manifest.add_disk_layers();
      listed = layers_.at({layer.blob().digest(), space}).layer;
      listed.set_own(layer.own());
    }
  }
  return store_.add(std::move(manifest), root);
}

std::shared_ptr<const snapshot::Snapshot> IncomingSnapshot::finish() {
  if (arrived_ < missing_.size()) {
    fail(ErrorCode::invalid_argument, "the data ended before all of ", missing_[arrived_].digest, " had come");
  }
  if (bundle_.has_root() && !root_) root_ = store_one(bundle_.root(), nullptr);
  if (!whole_) whole_ = store_one(bundle_.snapshot(), root_);
  return whole_;
}

}  // namespace forkd::transfer
