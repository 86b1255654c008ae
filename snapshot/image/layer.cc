#include "snapshot/image/layer.h"

#include <array>

#include "base/error.h"
#include "base/units.h"
#include "snapshot/image/digest.h"

namespace forkd::image {
namespace {

constexpr std::string_view whiteout_prefix = ".wh.";
constexpr std::string_view opaque_whiteout = ".wh..wh..opq";
constexpr size_t tar_block_bytes = 512;

// A layer's tar archive, counted and hashed as it is decompressed.
class LayerStream {
 public:
  LayerStream(const Layer& layer, uint64_t max_bytes)
      : plain_(decompressed(layer.blob.stream(), "it")), hasher_(layer.diff_id), max_bytes_(max_bytes) {}

  std::string_view next() {
    if (ended_) return {};
    const std::string_view bytes = plain_.next();
    if (bytes.empty()) {
      ended_ = true;
      // `umoci insert` stops right after the last file's data, which Go's reader accepts and libarchive does not.
      static constexpr std::array<char, tar_block_bytes> zeros{};
      return {zeros.data(), (tar_block_bytes - bytes_ % tar_block_bytes) % tar_block_bytes};
    }
    bytes_ += bytes.size();
    if (bytes_ > max_bytes_) {
      fail(ErrorCode::exhausted, "it expands to more than ", format_size(max_bytes_), "; pass a larger --disk");
    }
    hasher_.add(bytes);
    return bytes;
  }

  // The digest also covers what follows the archive's end marker.
  std::string finish() && {
    while (!ended_) next();
    return std::move(hasher_).finish();
  }

 private:
  ByteStream plain_;
  Hasher hasher_;
  uint64_t max_bytes_;
  uint64_t bytes_ = 0;
  bool ended_ = false;
};

// Returns false if the path is no whiteout.
bool apply_whiteout(std::string_view path, TreeWriter& tree) {
  while (path.ends_with('/')) path.remove_suffix(1);
  const std::string_view folder = path.substr(0, path.rfind('/') + 1);
  const std::string_view name = path.substr(folder.size());
  if (!name.starts_with(whiteout_prefix)) return false;

  const std::string_view hidden = name.substr(whiteout_prefix.size());
  if (name == opaque_whiteout) {
    tree.hide_lower_contents(folder);
  } else if (hidden.empty() || hidden == "." || hidden == "..") {
    fail(ErrorCode::invalid_argument, "the whiteout ", printable(path), " names no file");
  } else {
    tree.hide_lower(cat(folder, hidden));
  }
  return true;
}

// These describe the storage of the machine that built the image, and a container would not see them.
void drop_builder_attributes(Attributes& attributes) {
  std::erase_if(attributes.extended, [](const auto& attribute) {
    return attribute.first == "security.selinux" || attribute.first.starts_with("trusted.overlay.");
  });
}

}  // namespace

void apply_layer(const Layer& layer, TreeWriter& tree, uint64_t max_bytes, const EntryVisitor& added) {
  // A pass of its own, so that no parser sees bytes that the manifest does not vouch for.
  if (!layer.digest.empty()) require_digest("it", layer.blob.digest(layer.digest), layer.digest);

  tree.begin_layer();
  LayerStream stream(layer, max_bytes);
  read_plain_tarball({.next = [&] { return stream.next(); }}, "it", [&](Entry& entry) {
    if (apply_whiteout(entry.path, tree)) return;
    drop_builder_attributes(entry.attributes);
    tree.add(entry);
    added(entry);
  });
  require_digest("its tar archive", std::move(stream).finish(), layer.diff_id);
}

}  // namespace forkd::image
