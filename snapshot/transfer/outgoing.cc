#include "snapshot/transfer/outgoing.h"

#include <algorithm>

#include "snapshot/format/layer.h"
#include "snapshot/image/digest.h"
#include "snapshot/store/record.h"

namespace forkd::transfer {
namespace {

std::string read_piece(std::string_view start, int file, uint64_t bytes, uint64_t offset) {
  const size_t size = std::min<uint64_t>(transfer_piece_bytes, bytes - offset);
  std::string piece(start.substr(std::min<uint64_t>(offset, start.size()), size));
  const size_t known = piece.size();
  piece.resize(size);
  if (known < size) read_at(file, std::as_writable_bytes(std::span(piece)).subspan(known), offset + known, "a layer");
  return piece;
}

std::string index_blob_of(const snapshot::Snapshot& stored, snapshot::Space space) {
  snapshot::Index index = stored.index(space);
  index.snapshot_id = blank_id;
  return snapshot::encode_index(index);
}

}  // namespace

std::string blob_digest_of(snapshot::StoredFile& file, const proto::Layer& layer) {
  // Held throughout, so that those who ask together read the file once.
  const auto known = file.blob_digest.lock();
  if (!known->empty()) return *known;
  const Fd fd = file.open();
  snapshot::verify_layer(fd.get(), {layer.bytes(), layer.hash()}, file.name());
  const std::string header = snapshot::layer_header(blank_id);
  image::Hasher hasher;
  for (uint64_t offset = 0; offset < layer.bytes(); offset += transfer_piece_bytes) {
    hasher.add(read_piece(header, fd.get(), layer.bytes(), offset));
  }
  return *known = std::move(hasher).finish();
}

proto::BundledSnapshot bundle_one(const snapshot::Snapshot& stored) {
  proto::BundledSnapshot bundled;
  *bundled.mutable_description() = stored.description();
  for (const snapshot::Space space : snapshot::both_spaces) {
    if (space == snapshot::Space::memory && !stored.has_memory()) continue;
    proto::BundledSpace& part = space == snapshot::Space::memory ? *bundled.mutable_memory() : *bundled.mutable_disk();
    const std::string index = index_blob_of(stored, space);
    part.mutable_index()->set_digest(image::digest_of(index));
    part.mutable_index()->set_bytes(index.size());
    for (const proto::Layer& layer : stored.record()->layers(space)) {
      proto::BundledLayer& listed = *part.add_layers();
      listed.set_own(layer.own());
      listed.mutable_blob()->set_bytes(layer.bytes());
      listed.mutable_blob()->set_digest(blob_digest_of(*stored.record()->file(layer_name(layer.id(), space)), layer));
    }
  }
  return bundled;
}

OutgoingSnapshot::OutgoingSnapshot(std::shared_ptr<const snapshot::Snapshot> stored) : stored_(std::move(stored)) {
  proto::Bundle bundle;
  bundle.set_format_version(bundle_version);
  try {
    *bundle.mutable_snapshot() = bundle_one(*stored_);
    add_sources(*stored_, bundle.snapshot());
    if (stored_->root()) {
      *bundle.mutable_root() = bundle_one(*stored_->root());
      add_sources(*stored_->root(), bundle.root());
    }
  } catch (const Error& error) {
    throw snapshot::about_snapshot(stored_->id(), error);
  }
  bundle_ = serialize_stably(bundle);
  if (bundle_.size() > max_bundle_bytes) {
    fail(ErrorCode::exhausted, "the description of snapshot ", stored_->id(), " is larger than the ",
         format_size(max_bundle_bytes), " that can travel; give it a shorter warm-up");
  }
}

void OutgoingSnapshot::add_sources(const snapshot::Snapshot& stored, const proto::BundledSnapshot& bundled) {
  for (const snapshot::Space space : snapshot::both_spaces) {
    const proto::BundledSpace& part = space_of(bundled, space);
    if (part.has_index()) {
      sources_[part.index().digest()] = {.start = index_blob_of(stored, space), .bytes = part.index().bytes()};
    }
    auto open = stored.layers(space).begin();
    for (const proto::BundledLayer& layer : part.layers()) {
      sources_[layer.blob().digest()] = {snapshot::layer_header(blank_id), (*open++)->fd.get(), layer.blob().bytes()};
    }
  }
}

std::string OutgoingSnapshot::read(const std::string& digest, uint64_t offset) const {
  const auto found = sources_.find(digest);
  if (found == sources_.end()) fail(ErrorCode::not_found, "snapshot ", stored_->id(), " has no such blob");
  const Source& source = found->second;
  if (offset >= source.bytes) fail(ErrorCode::invalid_argument, digest, " has only ", source.bytes, " bytes");
  return read_piece(source.start, source.file, source.bytes, offset);
}

}  // namespace forkd::transfer
