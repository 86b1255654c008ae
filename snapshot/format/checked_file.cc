#include "snapshot/format/checked_file.h"

#include <xxhash.h>

#include <array>
#include <bit>
#include <cstring>

#include "base/error.h"
#include "base/file.h"

namespace forkd::snapshot {
namespace {

static_assert(std::endian::native == std::endian::little, "stored numbers are little-endian");

// No version may change the envelope: that is what tells a newer file from a damaged one.
struct Envelope {
  std::array<char, 8> magic;
  uint32_t version;
  uint32_t reserved;
  uint64_t payload_bytes;
};
using Checksum = uint64_t;
constexpr size_t wrapping_bytes = sizeof(Envelope) + sizeof(Checksum);

Envelope read_envelope(std::string_view bytes, FileType type, std::string_view what) {
  if (bytes.size() < wrapping_bytes) fail(ErrorCode::damaged, what, " is cut short at ", bytes.size(), " bytes");
  Envelope envelope{};
  std::memcpy(&envelope, bytes.data(), sizeof envelope);
  if (!bytes.starts_with(type.magic)) fail(ErrorCode::damaged, what, " does not start with \"", type.magic, "\"");
  if (envelope.payload_bytes != bytes.size() - wrapping_bytes) {
    fail(ErrorCode::damaged, what, " holds ", bytes.size() - wrapping_bytes, " bytes where its header says ",
         envelope.payload_bytes);
  }
  return envelope;
}

void refuse_newer(const Envelope& envelope, FileType type, std::string_view what) {
  if (envelope.version > type.version) {
    fail(ErrorCode::unsupported, what, " has format version ", envelope.version,
         ", and this forkd reads up to version ", type.version, ": upgrade forkd");
  }
}

}  // namespace

std::string wrap_checked(FileType type, std::string_view payload) {
  Envelope envelope{.version = type.version, .payload_bytes = payload.size()};
  if (type.magic.size() != envelope.magic.size()) fail(ErrorCode::internal, "a magic has eight characters");
  type.magic.copy(envelope.magic.data(), envelope.magic.size());

  std::string bytes;
  bytes.reserve(payload.size() + wrapping_bytes);
  bytes.append(reinterpret_cast<const char*>(&envelope), sizeof envelope).append(payload);
  const Checksum checksum = XXH3_64bits(bytes.data(), bytes.size());
  bytes.append(reinterpret_cast<const char*>(&checksum), sizeof checksum);
  return bytes;
}

CheckedContents unwrap_checked(std::string_view bytes, FileType type, std::string_view what) {
  const Envelope envelope = read_envelope(bytes, type, what);
  const size_t covered = bytes.size() - sizeof(Checksum);
  Checksum checksum = 0;
  std::memcpy(&checksum, bytes.data() + covered, sizeof checksum);
  if (checksum != XXH3_64bits(bytes.data(), covered)) fail(ErrorCode::damaged, what, " fails its checksum");
  refuse_newer(envelope, type, what);
  return {envelope.version, std::string(bytes.substr(sizeof envelope, envelope.payload_bytes))};
}

std::string_view peek_checked(std::string_view bytes, FileType type, std::string_view what) {
  const Envelope envelope = read_envelope(bytes, type, what);
  refuse_newer(envelope, type, what);
  return bytes.substr(sizeof envelope, envelope.payload_bytes);
}

void write_checked_file(const std::string& path, FileType type, std::string_view payload) {
  replace_file(path, wrap_checked(type, payload));
}

CheckedContents read_checked_file(const std::string& path, FileType type) {
  return unwrap_checked(read_file(path), type, path);
}

}  // namespace forkd::snapshot
