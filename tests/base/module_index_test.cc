#include "base/module_index.h"

#include <catch2/catch.hpp>

namespace forkd {
namespace {

TEST_CASE("A module is found by name or alias, and comes after what it needs") {
  const std::string_view dependencies =
      "k/base.ko.xz:\nk/mid.ko.xz: k/base.ko.xz\nk/top-fs.ko: k/mid.ko.xz k/base.ko.xz\n";
  const std::string_view aliases = "# alias gone base\nalias fs-top top_fs\nalias bus:v1* mid\n";
  using Files = std::vector<std::string>;
  const Files all{"k/base.ko.xz", "k/mid.ko.xz", "k/top-fs.ko"};
  CHECK(module_files_for("top_fs", dependencies, "") == all);
  CHECK(module_files_for("fs-top", dependencies, aliases) == all);
  CHECK(module_files_for("bus:v123", dependencies, aliases) == Files{"k/base.ko.xz", "k/mid.ko.xz"});
  CHECK(module_files_for("gone", dependencies, aliases).empty());
}

TEST_CASE("Modules that need the same file get it once, and a list without colons names built-in modules") {
  std::vector<std::string> files;
  for (const char* name : {"a", "b"}) CHECK(add_module_files(name, "a.ko: c.ko\nb.ko: c.ko\n", files));
  CHECK_FALSE(add_module_files("ext", "kernel/ext4.ko\n", files));
  CHECK(add_module_files("ext4", "kernel/ext4.ko\n", files));
  CHECK(files == std::vector<std::string>{"c.ko", "a.ko", "b.ko", "kernel/ext4.ko"});
}

}  // namespace
}  // namespace forkd
