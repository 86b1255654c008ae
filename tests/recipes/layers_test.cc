#include "tools/builder/layers.h"

#include <catch2/catch.hpp>
#include <filesystem>

#include "base/file.h"
#include "base/units.h"
#include "tests/client/mock_daemon.h"

namespace forkd::test {
namespace {

// The daemon has every key in its cache.
struct LayerBuild {
  LayerBuild() {
    for (const char* name : {"root", "modules"}) {
      std::filesystem::create_directory(folder / name);
      replace_file(folder / name + "/file", "first");
    }
    options.modules = kernel.modules;
    request.set_disk_bytes(16 * mib);
  }
  builder::Layers layers() { return {client, kernel, request, options}; }
  std::string last_key() { return daemon.requests(proto::Request::kInspectSnapshot).back().inspect_snapshot().name(); }

  TempDir folder;
  MockDaemon daemon;
  client::Client client{daemon.socket_path()};
  builder::Kernel kernel{.digest = "sha256:0", .modules = folder / "modules", .release = "9.9"};
  builder::Options options;
  proto::BootRequest request;
};

TEST_CASE_METHOD(LayerBuild, "the cache's key follows the files of --modules") {
  const auto key = [&] {
    layers().from_source(folder / "root", {});
    return last_key();
  };
  const std::string first = key();
  CHECK(key() == first);
  replace_file(folder / "modules/file", "second");
  CHECK(key() != first);
}

TEST_CASE_METHOD(LayerBuild, "a source or a module that changes while the build reads it is not cached") {
  options.no_cache = true;
  layers().from_source(folder / "root", {});
  REQUIRE(daemon.requests(proto::Request::kTagSnapshot).size() == 1);

  const std::string edited = folder / GENERATE("root/file", "modules/file");
  options.progress = [&](std::string_view line) {
    if (line.starts_with("Writing a disk")) replace_file(edited, "second");
  };
  CHECK_THROWS_WITH(layers().from_source(folder / "root", {}), Catch::Contains("changed since the build began"));
  CHECK(daemon.requests(proto::Request::kTagSnapshot).size() == 1);
}

}  // namespace
}  // namespace forkd::test
