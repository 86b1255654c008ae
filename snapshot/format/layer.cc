#include "snapshot/format/layer.h"

#include <xxhash.h>

#include <algorithm>
#include <array>
#include <vector>

#include "base/error.h"
#include "base/file.h"
#include "snapshot/format/checked_file.h"

namespace forkd::snapshot {
namespace {

// The header is a checked envelope around the ID.
constexpr FileType layer_file{"forkdLYR", format_version};
constexpr size_t layer_transfer_bytes = 512 * kib;

std::unique_ptr<XXH3_state_t, void (*)(XXH3_state_t*)> start_hash() {
  XXH3_state_t* state = XXH3_createState();
  if (state == nullptr) fail_errno(ENOMEM, "start a checksum");
  XXH3_64bits_reset(state);
  return {state, [](XXH3_state_t* used) { XXH3_freeState(used); }};
}

}  // namespace

LayerWriter::LayerWriter(Fd file, std::string_view id, std::string what)
    : file_(std::move(file)), what_(std::move(what)), hash_(start_hash()), buffer_(layer_header(id)) {
  if (buffer_.size() != layer_header_bytes) fail(ErrorCode::internal, "\"", id, "\" is not a snapshot ID");
}

ChunkEntry LayerWriter::append(const EncodedChunk& chunk) {
  const ChunkEntry entry{.offset = written_ + buffer_.size(),
                         .hash = hash_chunk(chunk.bytes),
                         .size = static_cast<uint32_t>(chunk.bytes.size()),
                         .pages = static_cast<uint8_t>(chunk.pages),
                         .encoding = chunk.encoding};
  buffer_ += text_of(chunk.bytes);
  if (buffer_.size() >= layer_transfer_bytes) flush();
  return entry;
}

LayerDigest LayerWriter::finish() {
  flush();
  return {written_, XXH3_64bits_digest(hash_.get())};
}

void LayerWriter::flush() {
  write_at(file_.get(), bytes_of(buffer_), written_, what_);
  XXH3_64bits_update(hash_.get(), buffer_.data(), buffer_.size());
  written_ += buffer_.size();
  buffer_.clear();
}

std::string layer_header(std::string_view id) {
  return wrap_checked(layer_file, id);
}

void check_layer_header(std::string_view bytes, std::string_view what) {
  unwrap_checked(bytes, layer_file, cat("the header of ", what));
}

void check_layer_size(uint64_t actual, uint64_t expected, std::string_view what) {
  if (actual != expected) {
    fail(ErrorCode::damaged, what, actual < expected ? " is cut short" : " has grown", ": it has ", actual,
         " bytes instead of ", expected);
  }
}

LayerDigest digest_layer(int file, std::string_view what) {
  const uint64_t bytes = file_size(file);
  std::vector<std::byte> buffer(layer_transfer_bytes);
  const auto hash = start_hash();
  for (uint64_t offset = 0; offset < bytes; offset += buffer.size()) {
    const auto part = std::span(buffer).first(std::min<uint64_t>(buffer.size(), bytes - offset));
    read_at(file, part, offset, what);
    XXH3_64bits_update(hash.get(), part.data(), part.size());
  }
  return {bytes, XXH3_64bits_digest(hash.get())};
}

void verify_layer(int file, const LayerDigest& expected, std::string_view what) {
  check_layer_size(file_size(file), expected.bytes, what);
  std::array<std::byte, layer_header_bytes> header{};
  read_at(file, header, 0, what);
  check_layer_header(text_of(header), what);
  if (digest_layer(file, what).hash != expected.hash) fail(ErrorCode::damaged, what, " fails its checksum");
}

}  // namespace forkd::snapshot
