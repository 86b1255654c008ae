#pragma once

#include <string>
#include <string_view>

namespace forkd {

// Where large temporary files go: $TMPDIR, or else /var/tmp. Not /tmp, which is often memory.
std::string scratch_folder();

// A new folder that only this user can open. It goes with this object, contents and all.
class TempFolder {
 public:
  explicit TempFolder(const std::string& parent = scratch_folder());
  TempFolder(const TempFolder&) = delete;
  TempFolder& operator=(const TempFolder&) = delete;
  ~TempFolder();

  const std::string& path() const { return path_; }
  std::string operator/(std::string_view name) const { return path_ + "/" + std::string(name); }

 private:
  std::string path_;
};

}  // namespace forkd
