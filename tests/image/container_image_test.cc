#include <unistd.h>

#include <catch2/catch.hpp>
#include <filesystem>

#include "base/child.h"
#include "base/error.h"
#include "base/file.h"
#include "base/units.h"
#include "snapshot/image/source.h"
#include "tests/image/made_up_image.h"

namespace forkd::test {
namespace {

using Catch::Contains;

image::Imported import_settings(const std::string& source) {
  image::TreeWriter tree(32 * mib);
  return image::import_source(source, tree);
}

TEST_CASE("whiteouts hide lower layers only, wherever they come in their own") {
  MadeUpImage image;
  image.add_layer(R"(mkdir -p early/sub late/sub gone/sub again usr/lib; ln -s usr/lib lib; ln -s usr link
                     touch early/old late/old late/sub/old gone/sub/old again/old file kept same usr/lib/x usr/lib/y)",
                  "--recursion .");
  image.add_layer(R"(mkdir -p early late/sub again lib never; echo new >same
                     touch early/new late/sub/new again/new early/.wh..wh..opq late/.wh..wh..opq never/.wh.there \
                       .wh.gone .wh.file .wh.same .wh.again .wh.link lib/.wh.x)",
                  "early/.wh..wh..opq early/new late/sub/new late/.wh..wh..opq .wh.gone ./.wh.file same .wh.same "
                  "again/new .wh.again .wh.link lib/.wh.x never/.wh.there");
  const DiskInspector disk = imported_disk(image.finish());
  CHECK(names_in(disk, "/") == "again early kept late lib same usr");
  CHECK(names_in(disk, "early") == "new");
  CHECK(names_in(disk, "late") == "sub");
  CHECK(names_in(disk, "late/sub") == "new");
  CHECK(names_in(disk, "again") == "new");
  CHECK(names_in(disk, "usr/lib") == "y");
  CHECK(disk.contents("same") == "new\n");

  image.add_layer("touch only .wh..wh..opq", "only .wh..wh..opq");
  CHECK(names_in(imported_disk(image.finish()), "/") == "only");
  image.add_layer("touch .wh...", ".wh...");
  CHECK_THROWS_WITH(imported_disk(image.finish()), Contains("layer 4 of 4") && Contains("names no file"));
}

TEST_CASE("hard links and extended attributes hold across layers") {
  MadeUpImage image;
  image.add_layer("echo old >café; ln café b; ln café c",
                  "--pax-option=SCHILY.xattr.user.note:=hi,SCHILY.xattr.trusted.overlay.origin:=x café b c");
  // The link's target is in the lower layer alone.
  image.add_layer("touch .wh.café x; ln x d; echo new >c",
                  "--transform='s/^x$/b/RSh' --transform='s/^x$/.wh.x/rSH' "
                  "x d .wh.café c");
  const DiskInspector disk = imported_disk(image.finish());
  CHECK(names_in(disk, "/") == "b c d");
  CHECK(disk.stat("b") == disk.stat("d"));
  CHECK_THAT(disk.stat("b"), Contains("Links: 2") && Contains("user.note") && !Contains("overlay"));
  CHECK(disk.contents("d") == "old\n");
  CHECK(disk.contents("c") == "new\n");
}

TEST_CASE("no layer reaches the host through an earlier layer's symbolic link") {
  const TempDir host;
  replace_file(host / "canary", "alive");
  MadeUpImage image;
  image.add_layer(cat("ln -s ", host.path(), " out; ln -s ../../../../..", host.path(), " up"), "out up");
  image.add_layer("mkdir out up; touch out/.wh.canary up/.wh..wh..opq", "out/.wh.canary up/.wh..wh..opq");
  image.add_layer("mkdir out up; echo inside | tee out/canary up/second", "out/canary up/second");
  image.settings = R"({"WorkingDir":"/out/work"})";
  CHECK(names_in(imported_disk(image.finish()), host.path()) == "canary second work");
  CHECK(shell_output(cat("cd ", host.path(), "; ls -A; cat canary")) == "canary\nalive");
}

TEST_CASE("a layer's compression is told from its bytes, and it may be empty") {
  MadeUpImage image;
  image.algorithm = GENERATE("sha256", "sha512");
  // The last has two gzip members, as eStargz does.
  for (const char* compress : {"cat", "gzip", "xz -0", "zstd", "busybox bzip2", "dd bs=700 count=1 | gzip; gzip"}) {
    image.add_layer(cat("seq 99999 >", image.layers.size()), cat(image.layers.size()), compress);
  }
  // Frames that are to be skipped lie between and after the others, as in zstd:chunked.
  image.add_layer("seq 99999 >6", "6",
                  R"(skip() { printf 'P*M\030\1\0\0\0x'; }; dd bs=700 count=1 | zstd; skip; zstd; skip)");
  image.add_layer(":", "-T /dev/null");
  image.add_layer(":", "-T /dev/null; : >../layer");
  image.add_layer(":", "-T /dev/null; : >../layer", "cat");
  const DiskInspector disk = imported_disk(image.finish());
  CHECK(names_in(disk, "/") == "0 1 2 3 4 5 6");
  for (const char* name : {"0", "1", "2", "3", "4", "5", "6"})
    CHECK((disk.contents(name) == shell_output("seq 99999")));
}

TEST_CASE("an archive of a layout gives the same image in any order, compressed or through a pipe") {
  MadeUpImage image;
  image.add_layer("seq 200000 >file", "file", "cat");
  const std::string manifest = image.add_manifest();
  image.write_index(manifest);
  image.shell("touch layout/README");
  image.shell(GENERATE("tar -cf archive -C layout index.json oci-layout README blobs",
                       "tar -cf archive -C layout README oci-layout index.json blobs",
                       "tar -czf archive -C layout ./README ./blobs ./oci-layout ./index.json"));
  CHECK((imported_disk(image.work / "archive").contents("file") == shell_output("seq 200000")));

  Pipe pipe = make_pipe();
  Child writer({"cat", image.work / "archive"}, {.descriptors = {{pipe.write_end.get(), STDOUT_FILENO}}});
  pipe.write_end.reset();
  const std::string path = cat("/dev/fd/", pipe.read_end.get());
  CHECK(import_settings(path).description == cat(path, "@", digest_in(manifest)));
  CHECK(writer.wait() == 0);
}

TEST_CASE("a root file system that begins like an image is still one, and a tarball has its own digest") {
  const MadeUpImage image;
  image.shell("mkdir blobs; echo {} | tee manifest.json index.json program");
  const std::string members = GENERATE("blobs index.json manifest.json program", "blobs index.json manifest.json");
  image.shell(cat("tar ", GENERATE("-cf", "-czf"), " root ", members));
  const DiskInspector disk = imported_disk(image.work / "root");
  CHECK(names_in(disk, "/") == members);
  CHECK(disk.contents("manifest.json") == "{}\n");
  CHECK(import_settings(image.work / "root").description ==
        cat(image.work / "root", "@sha256:", image.shell("sha256sum root").substr(0, 64)));
  CHECK_THROWS_WITH(imported_disk(image.work / "root:1"), Contains("not a container image"));
}

TEST_CASE("settings become defaults, and the working folder is made if it is missing") {
  MadeUpImage image;
  image.add_layer("mkdir -m 700 srv; touch program", "srv program");
  CHECK(import_settings(image.finish()).defaults.ByteSizeLong() == 0);

  image.settings = R"({"Env":["A=1=2","B="],"User":"app:42","WorkingDir":"srv/app","Cmd":null})";
  const proto::CommandDefaults defaults = import_settings(image.finish()).defaults;
  CHECK(std::vector(defaults.env().begin(), defaults.env().end()) == std::vector<std::string>{"A=1=2", "B="});
  CHECK(defaults.user() == "app:42");
  CHECK(defaults.workdir() == "/srv/app");
  const DiskInspector disk = imported_disk(image.layout());
  CHECK_THAT(disk.stat("srv"), Contains("0700"));
  CHECK_THAT(disk.stat("srv/app"), Contains("directory") && Contains("0755"));

  for (const auto& [settings, complaint] : {std::pair{R"({"Env":["A"]})", "\"Env\""},
                                            {R"({"Env":"A=1"})", "\"Env\""},
                                            {R"({"User":0})", "\"User\""},
                                            {R"({"WorkingDir":"/program"})", "not a folder"},
                                            {"{", "not JSON"}}) {
    image.settings = settings;
    CHECK_THROWS_WITH(imported_disk(image.finish()), Contains(complaint));
  }
}

TEST_CASE("an index gives its baseline amd64 image, and any other platform is named") {
  MadeUpImage image;
  image.add_layer("touch baseline", "baseline");
  const std::string ours = image.add_manifest(for_platform("amd64"));
  image.add_layer("touch other", "other");
  const std::string newer = image.add_manifest(for_platform("amd64", "v3"));
  image.architecture = "arm64";
  const std::string foreign =
      cat(image.add_manifest(for_platform("arm64", "v8")), ",", image.add_blob("{}", for_platform("unknown")), ",",
          image.add_blob("{}", for_platform("s390x")));
  const std::string all = cat(foreign, ",", newer, ",", ours);
  CHECK(names_in(imported_disk(image.write_index(all)), "/") == "baseline");
  CHECK(names_in(imported_disk(image.write_index(image.add_blob(index_of(all)))), "/") == "baseline");
  CHECK_THROWS_WITH(imported_disk(image.write_index(image.add_blob(index_of(foreign)))),
                    Contains("is for linux/arm64/v8, linux/s390x, and forkd runs linux/amd64"));
  CHECK_THROWS_WITH(imported_disk(image.finish()), Contains("is for linux/arm64,"));
}

TEST_CASE("what an index lists beside its image is passed over") {
  MadeUpImage image;
  image.add_layer("touch file", "file");
  const std::string ours = image.add_manifest(R"(,"artifactType":"application/vnd.oci.image.config.v1+json")");
  const std::string all = cat(
      image.add_blob("<xml/>", R"(,"mediaType":"application/xml")"), ",",
      image.add_blob("{}", R"(,"mediaType":"application/vnd.oci.image.manifest.v1+json","artifactType":"text/spdx")"),
      ",", ours);
  CHECK(names_in(imported_disk(image.write_index(all)), "/") == "file");
  CHECK(names_in(imported_disk(image.write_index(image.add_blob(index_of(all)))), "/") == "file");

  const std::string config = image.add_blob(R"({"os":"linux","architecture":"amd64","rootfs":{"type":"other"}})");
  CHECK_THROWS_WITH(imported_disk(image.write_index(image.add_blob(cat(R"({"config":)", config, "}")))),
                    Contains("unknown type 'other'"));
}

TEST_CASE("one of several images is chosen by name or digest, and a wrong name or path says what to pass") {
  MadeUpImage image;
  image.add_layer("touch first", "first");
  const std::string first = cat(image.add_manifest(named("v1")), ",", image.add_manifest(named("team/stable")));
  CHECK(names_in(imported_disk(image.write_index(first)), "/") == "first");
  image.add_layer("touch second", "second");
  image.write_index(cat(first, ",", image.add_manifest(named("team/app:latest"))));
  const std::string path = image.work / "a:b é";
  std::filesystem::rename(image.layout(), path);

  for (const std::string& name : {cat("v1"), digest_in(first)}) {
    CHECK(names_in(imported_disk(cat(path, ":", name)), "/") == "first");
  }
  for (const char* name : {"team/app:latest", "app:latest", "app"}) {
    CHECK(names_in(imported_disk(cat(path, ":", name)), "/") == "first second");
  }
  CHECK_THROWS_WITH(imported_disk(path), Contains("PATH:NAME with one of team/app:latest, team/stable, v1"));
  CHECK_THROWS_WITH(imported_disk(path + ":v2"), Contains("no image 'v2', only team/app:latest"));
  CHECK_THROWS_WITH(imported_disk(image.work / "app:1"), Contains("no such file") && Contains("pass docker://"));
}

TEST_CASE("a changed, cut or missing blob is refused") {
  MadeUpImage image;
  image.add_layer("seq 9999 >file", "file");
  const std::string manifest = image.add_manifest();
  image.write_index(manifest);
  for (const std::string& descriptor : {image.layers[0], image.config, manifest}) {
    const std::string path = image.blob_path(descriptor);
    const std::string bytes = read_file(path);
    replace_file(path, bytes.substr(0, 99) + "#" + bytes.substr(100));
    CHECK_THROWS_WITH(imported_disk(image.layout()), Contains("instead of " + digest_in(descriptor)));
    replace_file(path, bytes.substr(0, 99));
    CHECK_THROWS_WITH(imported_disk(image.layout()), Contains("get a new copy"));
    std::filesystem::remove(path);
    CHECK_THROWS_WITH(imported_disk(image.layout()), Contains("is missing"));
    replace_file(path, bytes);
  }
  CHECK_THROWS_WITH(imported_disk(image.write_index(R"({"digest":"sha256:../../../file"})")), Contains("no SHA-256"));
  CHECK_THROWS_WITH(imported_disk(image.write_index("")), Contains("holds no image"));
  image.diff_ids[0] = cat("\"", digest_in(manifest), "\"");
  CHECK_THROWS_WITH(imported_disk(image.finish()), Contains("its tar archive has the digest"));
  image.diff_ids.clear();
  CHECK_THROWS_WITH(imported_disk(image.finish()), Contains("manifest has 1 layers"));
}

TEST_CASE("a cut archive is refused before any layer is applied") {
  MadeUpImage image;
  image.add_layer("seq 200000 >file", "file", "cat");
  image.finish();
  image.shell(cat("tar ", GENERATE("-cf", "-czf"), " archive -C layout oci-layout blobs index.json; truncate -s ",
                  GENERATE("300000", "1024"), " archive"));
  image::TreeWriter tree(32 * mib);
  const image::ImportProgress progress{.step = [](std::string_view step) { FAIL(step); }};
  CHECK_THROWS_WITH(image::import_source(image.work / "archive", tree, progress),
                    Contains("truncated", Catch::CaseSensitive::No) || Contains("incomplete"));
}

TEST_CASE("what expands past the disk is refused, without being read to its end") {
  // Each of the first two is only the start of a terabyte: to read on would be to find it cut short.
  const std::string huge = "mkdir -p blobs/sha256; truncate -s 1T blobs/sha256/0; tar -c blobs/sha256/0 | head -c 1M";
  MadeUpImage image;
  image.shell(huge + " | gzip >archive");
  CHECK_THROWS_WITH(imported_disk(image.work / "archive"), Contains("expands to more than") && Contains("--disk"));
  image.add_layer(":", cat("-T /dev/null; ", huge, " >../layer"));
  CHECK_THROWS_WITH(imported_disk(image.finish()), Contains("do not fit") && Contains("--disk"));

  MadeUpImage padded;
  padded.add_layer("touch file", "file; truncate -s 65M ../layer", "zstd -1");
  CHECK_THROWS_WITH(imported_disk(padded.finish()), Contains("expands to more than") && Contains("--disk"));
}

}  // namespace
}  // namespace forkd::test
