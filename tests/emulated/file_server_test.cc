#include "emulated-host/file_server.h"

#include <fcntl.h>
#include <linux/fuse.h>

#include <catch2/catch.hpp>
#include <cstring>
#include <filesystem>
#include <set>

#include "base/error.h"
#include "base/file.h"
#include "tests/support/temp_dir.h"

namespace forkd::emulated {
namespace {

template <typename T>
std::string raw(const T& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

template <typename T>
T parsed(std::string_view bytes) {
  T value{};
  REQUIRE(bytes.size() >= sizeof value);
  std::memcpy(&value, bytes.data(), sizeof value);
  return value;
}

// Plays the emulated host's kernel.
class FuseClient {
 public:
  struct Reply {
    int error;
    std::string body;
  };

  explicit FuseClient(const std::string& root) : server_(root) {
    REQUIRE(ask(FUSE_INIT, 0, raw(fuse_init_in{FUSE_KERNEL_VERSION, FUSE_KERNEL_MINOR_VERSION})).error == 0);
  }

  Reply ask(uint32_t opcode, uint64_t node, const std::string& body = "") {
    const std::string reply = server_.answer(raw(fuse_in_header{.opcode = opcode, .unique = 1, .nodeid = node}) + body);
    return {-parsed<fuse_out_header>(reply).error, reply.substr(sizeof(fuse_out_header))};
  }
  uint64_t look_up(const std::string& name, uint64_t parent = FUSE_ROOT_ID) {
    return parsed<fuse_entry_out>(ask(FUSE_LOOKUP, parent, name).body).nodeid;
  }
  Reply try_open(uint64_t node, uint32_t flags = O_RDONLY) { return ask(FUSE_OPEN, node, raw(fuse_open_in{flags})); }
  uint64_t open(uint64_t node) { return parsed<fuse_open_out>(try_open(node).body).fh; }
  Reply read(uint64_t handle, uint64_t offset, uint32_t size, uint32_t opcode = FUSE_READ) {
    return ask(opcode, 0, raw(fuse_read_in{.fh = handle, .offset = offset, .size = size}));
  }

 private:
  FileServer server_;
};

TEST_CASE("a shared file can be read and not written") {
  const test::TempDir folder;
  replace_file(folder / "file", "contents");
  FuseClient client(folder.path());
  const uint64_t node = client.look_up("file");
  CHECK(client.read(client.open(node), 3, 100).body == "tents");
  CHECK(client.look_up("absent") == 0);

  CHECK(client.try_open(node, O_RDWR).error == EROFS);
  for (const uint32_t opcode : {FUSE_WRITE, FUSE_SETATTR, FUSE_UNLINK, FUSE_CREATE, FUSE_RENAME}) {
    CHECK(client.ask(opcode, node, "file").error == ENOSYS);
  }
  CHECK(read_file(folder / "file") == "contents");
}

TEST_CASE("an open file keeps its contents and size when it is replaced") {
  const test::TempDir folder;
  replace_file(folder / "program", "old");
  FuseClient client(folder.path());
  const uint64_t node = client.look_up("program");
  const uint64_t handle = client.open(node);

  replace_file(folder / "program", "newer");
  CHECK(client.read(handle, 0, 100).body == "old");
  CHECK(parsed<fuse_attr_out>(client.ask(FUSE_GETATTR, node).body).attr.size == 3);
  CHECK(client.try_open(node).error == ESTALE);
  CHECK(client.read(client.open(client.look_up("program")), 0, 100).body == "newer");
}

TEST_CASE("a folder that takes many replies lists each name once") {
  const test::TempDir folder;
  std::multiset<std::string> expected{".", ".."};
  for (int i = 0; i < 300; ++i) {
    open_file(folder / *expected.insert(cat(std::string(i % 40, 'n'), i)), O_CREAT | O_WRONLY);
  }
  FuseClient client(folder.path());
  const uint64_t handle = client.open(FUSE_ROOT_ID);

  std::multiset<std::string> listed;
  uint64_t offset = 0;
  for (std::string batch; !(batch = client.read(handle, offset, 512, FUSE_READDIR).body).empty();) {
    REQUIRE(batch.size() <= 512);
    for (size_t at = 0; at < batch.size();) {
      const auto entry = parsed<fuse_dirent>(batch.substr(at));
      listed.insert(batch.substr(at + FUSE_NAME_OFFSET, entry.namelen));
      offset = entry.off;
      at += FUSE_DIRENT_SIZE(&entry);
    }
  }
  CHECK(listed == expected);
}

TEST_CASE("a node lasts until each lookup of it is forgotten") {
  const test::TempDir folder;
  replace_file(folder / "file", "");
  FuseClient client(folder.path());
  const uint64_t node = client.look_up("file");
  REQUIRE(client.look_up("file") == node);
  client.ask(FUSE_FORGET, node, raw(fuse_forget_in{1}));
  CHECK(client.ask(FUSE_GETATTR, node).error == 0);
  client.ask(FUSE_BATCH_FORGET, 0, raw(fuse_batch_forget_in{1}) + raw(fuse_forget_one{node, 1}));
  CHECK(client.ask(FUSE_GETATTR, node).error == ESTALE);
}

TEST_CASE("the file server refuses requests that no kernel would make") {
  const test::TempDir folder;
  std::filesystem::create_directory(folder / "shared");
  replace_file(folder / "outside", "");
  std::filesystem::create_symlink("..", folder / "shared/link");
  REQUIRE(::mkfifo((folder / "shared/fifo").c_str(), 0600) == 0);
  FuseClient client(folder / "shared");

  CHECK(client.ask(FUSE_LOOKUP, FUSE_ROOT_ID, "..").error == EINVAL);
  CHECK(client.ask(FUSE_LOOKUP, FUSE_ROOT_ID, "link/outside").error == EINVAL);
  CHECK(client.ask(FUSE_LOOKUP, client.look_up("link"), "outside").error == ENOTDIR);
  CHECK(client.try_open(client.look_up("fifo")).error == EACCES);
  CHECK(client.read(12345, 0, 1).error == EBADF);
  CHECK(client.read(client.open(FUSE_ROOT_ID), 0, UINT32_MAX).error == EINVAL);
  CHECK(client.ask(FUSE_READ, FUSE_ROOT_ID, "short").error == EBADF);
  CHECK_THROWS_AS(client.ask(FUSE_BATCH_FORGET, 0, raw(fuse_batch_forget_in{UINT32_MAX})), Error);
  CHECK_THROWS_AS(FileServer(folder.path()).answer("short"), Error);
}

}  // namespace
}  // namespace forkd::emulated
