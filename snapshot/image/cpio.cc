#include "snapshot/image/cpio.h"

#include <endian.h>
#include <sys/stat.h>

#include <limits>
#include <utility>

#include "base/error.h"

// The format is in the kernel's Documentation/driver-api/early-userspace/buffer-format.rst.
namespace forkd::image {

void CpioWriter::add_folder(std::string_view path, uint32_t permissions) {
  add(path, {.mode = S_IFDIR | permissions});
}

void CpioWriter::add_file(std::string_view path, std::string_view contents, uint32_t permissions) {
  add(path, {.mode = S_IFREG | permissions, .contents = contents});
}

void CpioWriter::add_character_device(std::string_view path, uint32_t major, uint32_t minor, uint32_t permissions) {
  add(path, {.mode = S_IFCHR | permissions, .major = major, .minor = minor});
}

std::string CpioWriter::finish() {
  append("TRAILER!!!", {});
  return std::exchange(*this, {}).archive_;
}

void CpioWriter::add(std::string_view path, const Entry& entry) {
  while (path.starts_with('/')) path.remove_prefix(1);
  while (path.ends_with('/')) path.remove_suffix(1);
  if (path.empty() || path.find('\0') != std::string_view::npos) {
    fail(ErrorCode::invalid_argument, "'", printable(path), "' is not a path for an initramfs");
  }
  if (entry.contents.size() > std::numeric_limits<uint32_t>::max()) {
    fail(ErrorCode::invalid_argument, path, " is too large for an initramfs");
  }
  for (size_t slash = path.find('/'); slash != std::string_view::npos; slash = path.find('/', slash + 1)) {
    const auto parent = path.substr(0, slash);
    if (folders_.emplace(parent).second) append(parent, {.mode = S_IFDIR | 0755});
  }
  if (S_ISDIR(entry.mode)) folders_.emplace(path);
  append(path, entry);
}

void CpioWriter::append(std::string_view name, const Entry& entry) {
  const auto field = [&](size_t value) {
    const uint32_t big_endian = htobe32(static_cast<uint32_t>(value));
    archive_ += to_hex({reinterpret_cast<const char*>(&big_endian), sizeof big_endian});
  };
  const auto align = [&] { archive_.resize((archive_.size() + 3) / 4 * 4); };

  archive_ += "070701";
  field(++inodes_);
  field(entry.mode);
  field(0);  // Owner.
  field(0);  // Group.
  field(1);  // Links.
  field(0);  // Modification time.
  field(entry.contents.size());
  field(0);  // The device that holds the file: major,
  field(0);  // and minor.
  field(entry.major);
  field(entry.minor);
  field(name.size() + 1);
  field(0);  // Checksum, which this variant does not use.
  archive_ += name;
  archive_ += '\0';
  align();
  archive_ += entry.contents;
  align();
}

}  // namespace forkd::image
