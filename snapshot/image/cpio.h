#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <string_view>

namespace forkd::image {

// Builds an initramfs in memory: a cpio archive in the "newc" format. Root owns every entry.
//
// A path may begin with a slash. Missing parent folders are added, because the kernel does not make them.
class CpioWriter {
 public:
  void add_folder(std::string_view path, uint32_t permissions = 0755);
  void add_file(std::string_view path, std::string_view contents, uint32_t permissions = 0644);
  void add_character_device(std::string_view path, uint32_t major, uint32_t minor, uint32_t permissions = 0600);

  // Returns the archive, and leaves the writer empty.
  std::string finish();

 private:
  struct Entry {
    uint32_t mode = 0;
    std::string_view contents;
    uint32_t major = 0;
    uint32_t minor = 0;
  };
  void add(std::string_view path, const Entry& entry);
  void append(std::string_view name, const Entry& entry);

  std::string archive_;
  std::set<std::string, std::less<>> folders_;
  uint32_t inodes_ = 0;
};

}  // namespace forkd::image
