#include <fcntl.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <array>
#include <catch2/catch.hpp>
#include <csignal>
#include <filesystem>

#include "base/child.h"
#include "base/error.h"
#include "base/file.h"
#include "base/install_paths.h"
#include "snapshot/transfer/reference.h"
#include "tests/client/mock_daemon.h"
#include "tests/image/made_up_image.h"
#include "tests/support/skip.h"

// Images as umoci, skopeo and docker-registry make and serve them.
namespace forkd::test {
namespace {

namespace fs = std::filesystem;
using Catch::Contains;
using namespace std::chrono_literals;

// Builds built:v1, and unpacks it into unpacked/rootfs.
void build_with_umoci(const MadeUpImage& folder) {
  const bool root = ::geteuid() == 0;
  if (!root) report_skip("only root can give umoci's image other owners, a device and a file capability");
  const std::string rootless = root ? "" : " --rootless";
  const std::string unpack = cat("umoci unpack --image built:v1", rootless);
  folder.shell(cat("umoci init --layout built; umoci new --image built:v1; ", unpack, R"( one; cd one/rootfs
      mkdir -p usr/bin gone/deep opaque/old was-folder; mkdir -m 1777 tmp; ln -s usr/bin bin
      seq 50000 >usr/bin/tool; ln usr/bin/tool usr/bin/twin; echo long >usr/$(printf %0150d 0); mkfifo fifo
      echo old | tee gone/deep/file was-folder/file was-file changed removed 'café x'
      setfattr -n user.binary -v 0x00ff00 usr/bin/tool; setfattr -n user.folder -v yes usr; setfattr -n user.old -v 1 tmp
      )",
                   root ? R"(chown 100000:42 usr/bin/tool tmp; mknod null c 1 3
      setfattr -n security.capability -v 0x0100000200200000000000000000000000000000 'café x')"
                        : "",
                   R"(
      chmod 4751 usr/bin/tool; cd ../..; umoci repack --image built:v1 one; )",
                   unpack, R"( two; cd two/rootfs
      rm -r gone removed was-folder was-file; mkdir was-file; echo new | tee was-folder was-file/file changed
      chmod 750 usr; setfattr -x user.old tmp; cd ../..; umoci repack --image built:v1 two
      mkdir inserted; echo new >inserted/new; umoci insert --image built:v1 --opaque)",
                   rootless, " inserted /opaque; ", unpack, " unpacked"));
}

void check_same_attributes(const fs::path& file, const std::string& quoted, const DiskInspector& disk) {
  std::array<char, 1024> names{};
  const ssize_t size = check(::llistxattr(file.c_str(), names.data(), names.size()), "list attributes");
  int count = 0;
  for (const char* name = names.data(); name < names.data() + size; name += std::strlen(name) + 1) {
    if (std::string_view(name) == "security.selinux") continue;
    std::string value(1024, '\0');
    value.resize(check(::lgetxattr(file.c_str(), name, value.data(), value.size()), "read ", name));
    CHECK(disk.debugfs(cat("ea_get -f /dev/stdout ", quoted, " ", name)) == value);
    ++count;
  }
  CHECK(std::max<int64_t>(std::ranges::count(disk.debugfs("ea_list " + quoted), '\n') - 1, 0) == count);
}

// The host's side is read with system calls and the disk's with debugfs, so the importer has no part in either.
void check_same_tree(const fs::path& root, const std::string& path, const DiskInspector& disk) {
  INFO(path);
  const fs::path file = root / path;
  const std::string quoted = cat("\"", path, "\"");
  struct stat status{};
  check(::lstat(file.c_str(), &status), "examine ", path);
  const bool owners = ::geteuid() == 0;
  std::array<char, 64> expected{};
  const auto has = [&](const char* format, auto... values) {
    std::snprintf(expected.data(), expected.size(), format, values...);
    return Contains(expected.data());
  };
  const std::string found = disk.stat(quoted);
  CHECK_THAT(found, has("Mode:  0%03o ", status.st_mode & ALLPERMS));
  CHECK_THAT(found, has("User: %5u   Group: %5u ", owners ? status.st_uid : 0, owners ? status.st_gid : 0));
  check_same_attributes(file, quoted, disk);
  if (S_ISDIR(status.st_mode)) {
    CHECK(names_in(disk, path) ==
          shell_output(cat("LC_ALL=C ls -A '", file.string(), "' | paste -sd ' ' | tr -d '\\n'")));
    for (const auto& child : fs::directory_iterator(file)) check_same_tree(root, path / child.path().filename(), disk);
    return;
  }
  CHECK_THAT(found, has("Links: %lu ", status.st_nlink));
  CHECK_THAT(found, has("mtime: 0x%08lx", status.st_mtim.tv_sec));
  if (S_ISREG(status.st_mode)) CHECK((disk.contents(quoted) == read_file(file)));
  if (S_ISLNK(status.st_mode)) CHECK_THAT(found, Contains(cat("dest: \"", fs::read_symlink(file).string(), "\"")));
  if (S_ISFIFO(status.st_mode)) CHECK_THAT(found, Contains("FIFO"));
  if (S_ISCHR(status.st_mode)) CHECK_THAT(found, Contains("character special") && Contains("01:03"));
}

TEST_CASE("umoci's image gives the tree that umoci unpacks, from a layout and from either archive") {
  const MadeUpImage folder;
  build_with_umoci(folder);
  folder.shell(R"(skopeo copy oci:built:v1 docker-archive:docker.tar:app:1
                  skopeo copy --dest-compress-format=zstd --dest-compress docker-archive:docker.tar oci-archive:oci.tar)");
  for (const char* source : {"built:v1", "oci.tar", "docker.tar:app:1"}) {
    INFO(source);
    check_same_tree(folder.work / "unpacked/rootfs", ".", imported_disk(folder.work / source));
  }
}

TEST_CASE("skopeo's folder and an unpacked docker save without tags are images, and a lone manifest.json is none") {
  MadeUpImage image;
  image.add_layer("echo inside >file", "file");
  const std::string ours = image.add_manifest(for_platform("amd64"));
  image.write_index(image.add_blob(index_of(ours), R"(,"mediaType":"application/vnd.oci.image.index.v1+json")"));
  image.shell(R"(skopeo copy oci:layout dir:one; skopeo copy --all oci:layout dir:all; tar -cf one.tar -C one .
                 skopeo copy oci:layout docker-archive:saved.tar; mkdir saved; tar -xf saved.tar -C saved
                 rm -f saved/repositories; mkdir root; cp one/manifest.json root)");
  for (const char* source : {"one", "all", "one.tar", "saved"}) {
    CAPTURE(source);
    CHECK(names_in(imported_disk(image.work / source), "/") == "file");
  }
  CHECK(names_in(imported_disk(image.work / "root"), "/") == "manifest.json");
  CHECK_THROWS_WITH(imported_disk(image.work / "one:v1"), Catch::Contains("has no name"));
}

TEST_CASE("a docker save archive may link to its layers, be compressed or unpacked, and is checked") {
  MadeUpImage image;
  image.add_layer("echo genuine >file", "file");
  image.finish();
  // skopeo writes ID/layer.tar as a link to HEX.tar.
  image.shell(
      R"(skopeo copy oci:layout docker-archive:saved.tar:app:1; mkdir saved; tar -xf saved.tar -C saved; cd saved
      chmod -R u+w .; sed -i "s|$(echo *.tar)|$(echo */layer.tar)|" manifest.json; tar -czf ../linked.tgz .; cd ..
      sed s/genuine/changed/ saved.tar >layer.tar; sed s/amd64/arm64/ saved.tar >config.tar)");
  CHECK(imported_disk(image.work / "linked.tgz").contents("file") == "genuine\n");
  CHECK(imported_disk(image.work / "saved").contents("file") == "genuine\n");
  CHECK_THROWS_WITH(imported_disk(image.work / "layer.tar"), Contains("its tar archive has the digest"));
  CHECK_THROWS_WITH(imported_disk(image.work / "config.tar"), Contains("its configuration has the digest"));
}

// Debian's docker-registry on loopback, which wants a password, and a user whose configuration knows of it.
class RegistryAndUser {
 public:
  explicit RegistryAndUser(const MadeUpImage& image) : image_(image), server_(start_server()) {
    constexpr std::string_view marker = "listening on ";
    const auto deadline = std::chrono::steady_clock::now() + 60s;
    std::string log;
    while ((log = read_file(image.work / "registry.log")).find(marker) == std::string::npos) {
      if (server_.wait_for(10ms) || std::chrono::steady_clock::now() > deadline) FAIL("no registry: " << log);
    }
    log.erase(0, log.find(marker) + marker.size());
    address_ = log.substr(0, log.find('"'));
    image.shell(cat(R"(mkdir -p scratch .config/containers; echo >kernel
        printf '[[registry]]\nlocation="%s"\ninsecure=true\n' )",
                    address_, " >.config/containers/registries.conf"));
  }

  const std::string& address() const { return address_; }
  std::string reference(std::string_view name) const { return cat("docker://", address_, "/", name); }
  void log_in() const { skopeo("login -u user -p secret " + address_); }
  void push(std::string_view name) const { skopeo("copy --all oci:layout " + reference(name)); }

  Child start_build(const MockDaemon& daemon, std::string_view name, const Fd& output) const {
    return {
        {sibling_program("forkctl"), "--socket", daemon.socket_path(), "build", "name", "--from", reference(name),
         "--kernel", image_.work / "kernel", "--disk", "32M"},
        {.descriptors = {{output.get(), STDOUT_FILENO}, {output.get(), STDERR_FILENO}}, .environment = environment()}};
  }

  // Returns what forkctl printed.
  std::string build(const MockDaemon& daemon, std::string_view name, int status) const {
    const Fd output = open_file(image_.work / "output", O_WRONLY | O_CREAT | O_TRUNC);
    const int found = start_build(daemon, name, output).wait();
    std::string text = read_file(image_.work / "output");
    INFO(text);
    REQUIRE(found == status);
    CHECK(fs::is_empty(image_.work / "scratch"));
    return text;
  }

 private:
  std::vector<std::string> environment() const {
    return {"HOME=" + image_.work.path(), "TMPDIR=" + image_.work / "scratch",
            "REGISTRY_AUTH_FILE=" + image_.work / "auth.json"};
  }

  void skopeo(const std::string& arguments) const {
    std::string command;
    for (const std::string& variable : environment()) command += variable + " ";
    image_.shell(cat(command, "skopeo ", arguments));
  }

  Child start_server() const {
    image_.shell(R"(perl -e 'print "user:", crypt("secret", q($2b$04$) . "." x 22), "\n"' >passwords)");
    replace_file(
        image_.work / "registry.yml",
        cat("version: 0.1\nhttp: {addr: '127.0.0.1:0'}\nstorage: {filesystem: {rootdirectory: ", image_.work / "stored",
            "}}\nauth: {htpasswd: {realm: test, path: ", image_.work / "passwords", "}}\n"));
    const Fd log = open_file(image_.work / "registry.log", O_WRONLY | O_CREAT);
    return {{"docker-registry", "serve", image_.work / "registry.yml"},
            {.descriptors = {{log.get(), STDOUT_FILENO}, {log.get(), STDERR_FILENO}}}};
  }

  const MadeUpImage& image_;
  Child server_;
  std::string address_;
};

TEST_CASE("forkctl pulls from a registry with the user's credentials, and leaves no download behind") {
  MadeUpImage image;
  image.add_layer("echo hello >program", "program");
  image.settings = R"({"Env":["A=1"],"User":"1000","WorkingDir":"/work"})";
  const RegistryAndUser registry(image);
  MockDaemon daemon;
  CHECK_THAT(registry.build(daemon, "app:1", 125), Contains("401") && Contains("skopeo login"));

  registry.log_in();
  const auto push_index = [&](const std::string& entries, std::string_view name) {
    image.write_index(image.add_blob(index_of(entries), R"(,"mediaType":"application/vnd.oci.image.index.v1+json")"));
    registry.push(name);
  };
  const std::string ours = image.add_manifest(for_platform("amd64"));
  image.architecture = "arm64";
  const std::string foreign = image.add_manifest(for_platform("arm64"));
  push_index(cat(foreign, ",", ours), "app:1");
  push_index(foreign, "app:arm");

  CHECK_THAT(registry.build(daemon, "app:arm", 125), Contains("is for linux/arm64,"));
  CHECK_THAT(registry.build(daemon, "app@" + digest_in(foreign), 125), Contains("is for linux/arm64,"));
  CHECK_THAT(registry.build(daemon, "app:2", 125), Contains("manifest unknown"));
  CHECK_THAT(registry.build(daemon, "app@1", 125), Contains("a reference looks like"));
  CHECK(daemon.requests(proto::Request::kBoot).empty());

  registry.build(daemon, "app:1", 0);
  registry.build(daemon, "app:1@" + digest_in(ours), 0);
  const auto boots = daemon.requests(proto::Request::kBoot);
  REQUIRE(boots.size() == 2);
  for (const proto::Request& request : boots) {
    CHECK(request.boot().source() == registry.reference("app:1@" + digest_in(ours)));
    CHECK(request.boot().defaults().env().at(0) == "A=1");
    CHECK(request.boot().defaults().user() == "1000");
    CHECK(request.boot().defaults().workdir() == "/work");
  }
  Fd disk = make_memory_file("disk");
  check(::ftruncate(disk.get(), static_cast<off_t>(boots[0].boot().disk_bytes())), "size the disk");
  for (const proto::Request& request : daemon.requests(proto::Request::kBootPart)) {
    for (const auto& chunk : request.boot_part().disk()) apply_chunk(disk.get(), chunk);
    if (request.boot_part().end()) break;
  }
  const DiskInspector received(std::move(disk));
  CHECK(received.contents("program") == "hello\n");

  // A FIFO in the stored layer's place makes the registry, and so the download, wait.
  image.shell(cat("cd stored/docker/registry/v2/blobs/sha256/*/",
                  fs::path(image.blob_path(image.layers[0])).filename().string(), "; rm data; mkfifo data"));
  Child forkctl = registry.start_build(daemon, "app:1", make_memory_file("output"));
  const std::string open_files = cat("ls -l /proc/", forkctl.pid(), "/fd || true");
  while (image.shell(open_files).find("/scratch/") == std::string::npos) REQUIRE_FALSE(forkctl.wait_for(10ms));
  forkctl.signal(SIGKILL);
  CHECK(forkctl.wait() == 128 + SIGKILL);
  CHECK(fs::is_empty(image.work / "scratch"));
}

TEST_CASE("forkctl pulls an image through the mirrors of registries.conf, and obeys policy.json") {
  MadeUpImage image;
  for (int i = 0; i < 6; ++i) image.add_layer(cat("echo >file", i), cat("file", i));
  image.layers.push_back(image.layers.front());
  image.diff_ids.push_back(image.diff_ids.front());
  const std::string manifest = image.add_manifest();
  image.write_index(manifest);
  const RegistryAndUser registry(image);
  registry.log_in();
  registry.push("copies/app:1");
  MockDaemon daemon;
  const auto configure = [&](const std::string& file, const std::string& text) {
    replace_file(image.work / (".config/containers/" + file), text);
  };
  // The registry has nothing under `team` or `empty`.
  const std::string team = registry.address() + "/team", copies = registry.address() + "/copies";
  const std::string entry = cat("[[registry]]\nprefix='", team, "'\n");
  const auto mirror = [](const std::string& location) {
    return cat("[[registry.mirror]]\nlocation='", location, "'\n");
  };

  configure("registries.conf", entry + mirror(registry.address() + "/empty") + mirror(copies));
  CHECK_THAT(registry.build(daemon, "team/app:1", 0), Contains("passing over the mirror") && Contains("layer 7 of 7"));
  CHECK(daemon.requests(proto::Request::kBoot).at(0).boot().source() ==
        registry.reference("team/app:1@" + digest_in(manifest)));

  for (const std::string& by_digest_only : {entry + "mirror-by-digest-only=true\n" + mirror(copies),
                                            entry + mirror(copies) + "pull-from-mirror='digest-only'"}) {
    configure("registries.conf", by_digest_only);
    CHECK_THAT(registry.build(daemon, "team/app:1", 125), Contains("404"));
    registry.build(daemon, "team/app@" + digest_in(manifest), 0);
  }

  configure("registries.conf", cat("[registries.block]\nregistries=['", registry.address(), "']"));
  CHECK_THAT(registry.build(daemon, "copies/app:1", 125), Contains("registries.conf blocks"));

  configure("registries.conf", cat(entry, "location='", copies, "/'"));
  const auto set_policy = [&](const std::string& scope, std::string_view type) {
    configure("policy.json", cat(R"({"default":[{"type":"reject"}],"transports":{"docker":{")", scope,
                                 R"(":[{"type":")", type, R"("}]}}})"));
  };
  set_policy(copies, "insecureAcceptAnything");
  CHECK_THAT(registry.build(daemon, "team/app:1", 125), Contains("policy.json rejects"));
  set_policy(team + "/app", "signedBy");
  CHECK_THAT(registry.build(daemon, "team/app:1", 125), Contains("requires a signature"));
  set_policy(team, "insecureAcceptAnything");
  registry.build(daemon, "team/app:1", 0);
  configure("policy.json", "{");
  CHECK_THAT(registry.build(daemon, "team/app:1", 125), Contains("not a valid policy"));
}

TEST_CASE("an image's reference without a registry is in docker.io") {
  const auto full = [](const std::string& text) { return transfer::parse_image_reference("docker://" + text).text(); };
  CHECK(full("debian") == "docker.io/library/debian:latest");
  CHECK(full("python:3.12") == "docker.io/library/python:3.12");
  CHECK(full("team/app:1") == "docker.io/team/app:1");
  CHECK(full("index.docker.io/debian:12") == "docker.io/library/debian:12");
  const std::string pinned = "localhost:5000/app@sha512:" + std::string(128, 'a');
  CHECK(full(pinned) == pinned);
}

}  // namespace
}  // namespace forkd::test
