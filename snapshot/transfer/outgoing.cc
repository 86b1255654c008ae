#include "snapshot/transfer/outgoing.h"

#include <algorithm>
#include <bit>

#include "snapshot/image/digest.h"
#include "snapshot/store/record.h"
#include "snapshot/transfer/remnant_layer.h"

namespace forkd::transfer {
namespace {

using snapshot::ChunkEntry;
using snapshot::Space;

// Which layers travel. Of the others, the pages that are still read join the remnants.
std::vector<bool> choose_layers(const snapshot::Snapshot& stored, Space space, const std::vector<uint16_t>& used) {
  const snapshot::Index& index = stored.index(space);
  std::vector<uint64_t> bytes(index.layers);
  bool has_remnants = false;
  for (size_t i = 0; i < used.size(); ++i) {
    const bool whole = is_wholly_used(index.chunks[i], used[i]);
    if (whole) bytes[index.chunks[i].layer] += index.chunks[i].size;
    has_remnants = has_remnants || (!whole && used[i] != 0);
  }
  std::vector<bool> chosen;
  for (const proto::Layer& layer : stored.record()->layers(space)) {
    const uint64_t live = bytes[chosen.size()];
    chosen.push_back(live != 0 && live * least_layer_share >= layer.bytes() - snapshot::layer_header_bytes);
  }
  if (has_remnants && std::cmp_equal(std::count(chosen.begin(), chosen.end(), true), snapshot::max_layers)) {
    chosen[std::ranges::min_element(bytes) - bytes.begin()] = false;
  }
  return chosen;
}

}  // namespace

OutgoingSnapshot::OutgoingSnapshot(std::shared_ptr<const snapshot::Snapshot> stored) : stored_(std::move(stored)) {
  proto::Bundle bundle;
  bundle.set_format_version(bundle_version);
  proto::BundledSnapshot& bundled = *bundle.mutable_snapshot();
  *bundled.mutable_description() = stored_->description();
  try {
    if (stored_->has_memory()) *bundled.mutable_memory() = bundle_space(Space::memory);
    *bundled.mutable_disk() = bundle_space(Space::disk);
  } catch (const Error& error) {
    throw snapshot::about_snapshot(stored_->id(), error);
  }
  bundle_ = serialize_stably(bundle);
  if (bundle_.size() > max_bundle_bytes) {
    fail(ErrorCode::exhausted, "the description of snapshot ", stored_->id(), " is larger than the ",
         format_size(max_bundle_bytes), " that can travel; give it a shorter warm-up");
  }
}

proto::BundledSpace OutgoingSnapshot::bundle_space(Space space) {
  const snapshot::Index& index = stored_->index(space);
  const snapshot::OpenLayers files = stored_->open_layers(space);
  open_layers_.insert(open_layers_.end(), files.begin(), files.end());
  const std::vector<uint16_t> used = used_pages(index);
  const std::vector<bool> travels = choose_layers(*stored_, space, used);
  const std::vector<Ranges> ranges = readable_ranges(index);

  proto::BundledSpace part;
  std::vector<uint16_t> layer_numbers;
  for (const proto::Layer& layer : stored_->record()->layers(space)) {
    const size_t number = layer_numbers.size();
    layer_numbers.push_back(part.layers_size());
    if (!travels[number]) continue;
    const int file = files[number]->fd.get();
    snapshot::verify_layer(file, {layer.bytes(), layer.hash()}, files[number]->file->name());
    *part.add_layers() = bundle_layer(read_without_id(file), layer.bytes(), ranges[number], layer.own());
  }

  // The remnants are the last layer, so their chunks come last.
  const auto remnants = std::make_shared<RemnantLayer>();
  std::vector<ChunkEntry> chunks;
  std::vector<uint32_t> chunk_numbers(used.size());
  for (const bool as_stored : {true, false}) {
    for (size_t i = 0; i < used.size(); ++i) {
      const ChunkEntry& chunk = index.chunks[i];
      if (used[i] == 0 || as_stored != (travels[chunk.layer] && is_wholly_used(chunk, used[i]))) continue;
      chunk_numbers[i] = chunks.size();
      chunks.push_back(as_stored ? chunk : remnants->add(files[chunk.layer]->fd.get(), chunk, used[i]));
      chunks.back().layer = as_stored ? layer_numbers[chunk.layer] : part.layers_size();
    }
  }
  if (!remnants->empty()) {
    Ranges whole;
    whole.add(0, remnants->bytes());
    const LayerReader read = [remnants](uint64_t offset, std::span<std::byte> to) { remnants->read(offset, to); };
    *part.add_layers() = bundle_layer(read, remnants->bytes(), whole, true);
  }

  std::vector<snapshot::Extent> extents(index.extents.begin(), index.extents.end());
  for (snapshot::Extent& extent : extents) {
    extent.position = std::popcount(used[extent.chunk] & ((1U << extent.position) - 1));
    extent.chunk = chunk_numbers[extent.chunk];
  }
  *part.mutable_index() =
      bundle_index({blank_id, space, index.pages, static_cast<uint32_t>(part.layers_size()), chunks, extents});
  return part;
}

proto::BundledLayer OutgoingSnapshot::bundle_layer(const LayerReader& file, uint64_t bytes, const Ranges& ranges,
                                                   bool own) {
  proto::BundledLayer layer;
  layer.set_own(own);
  layer.set_bytes(bytes);
  for (proto::LayerPiece& piece : ranges.cut(bytes)) {
    piece.mutable_blob()->set_digest(digest_of_piece(file, piece));
    sources_[piece.blob().digest()] = {file, piece};
    *layer.add_pieces() = std::move(piece);
  }
  return layer;
}

proto::Blob OutgoingSnapshot::bundle_index(const snapshot::Index& index) {
  std::string bytes = snapshot::encode_index(index);
  proto::LayerPiece whole;
  whole.mutable_blob()->set_digest(image::digest_of(bytes));
  whole.mutable_blob()->set_bytes(bytes.size());
  whole.add_ranges()->set_bytes(bytes.size());
  LayerReader read = [bytes = std::move(bytes)](uint64_t offset, std::span<std::byte> to) {
    std::ranges::copy(bytes_of(bytes).subspan(offset, to.size()), to.begin());
  };
  sources_[whole.blob().digest()] = {std::move(read), whole};
  return whole.blob();
}

std::string OutgoingSnapshot::read(const std::string& digest, uint64_t offset) const {
  const auto found = sources_.find(digest);
  if (found == sources_.end()) fail(ErrorCode::not_found, "snapshot ", stored_->id(), " has no such blob");
  const auto& [file, piece] = found->second;
  if (offset >= piece.blob().bytes()) {
    fail(ErrorCode::invalid_argument, digest, " has only ", piece.blob().bytes(), " bytes");
  }
  return read_piece(file, piece, offset);
}

}  // namespace forkd::transfer
