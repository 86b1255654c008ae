#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "base/fd.h"
#include "snapshot/format/chunk.h"

struct XXH3_state_s;

// A layer is an immutable file: a header, then chunks back to back. Only an index knows where each begins.
namespace forkd::snapshot {

constexpr size_t layer_header_bytes = 48;

struct LayerDigest {
  uint64_t bytes = 0;
  uint64_t hash = 0;  // XXH3 of the whole file.
};

class LayerWriter {
 public:
  // `file` is empty, `id` is that of the snapshot being written, and `what` names the file in errors.
  LayerWriter(Fd file, std::string_view id, std::string what);

  // The caller fills in the entry's layer number.
  ChunkEntry append(const EncodedChunk& chunk);
  // Writes what is still buffered. Does not sync.
  LayerDigest finish();

 private:
  void flush();

  Fd file_;
  std::string what_;
  std::unique_ptr<XXH3_state_s, void (*)(XXH3_state_s*)> hash_;
  std::string buffer_;
  uint64_t written_ = 0;
};

std::string layer_header(std::string_view id);
// Throws unless `bytes` is the header of a layer that this build can read.
void check_layer_header(std::string_view bytes, std::string_view what);
void check_layer_size(uint64_t actual, uint64_t expected, std::string_view what);
LayerDigest digest_layer(int file, std::string_view what);
// Reads every byte, those of chunks that no index lists any more included.
void verify_layer(int file, const LayerDigest& expected, std::string_view what);

}  // namespace forkd::snapshot
