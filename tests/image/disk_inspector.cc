#include "tests/image/disk_inspector.h"

#include <unistd.h>
#include <zstd.h>

#include "base/child.h"
#include "base/error.h"
#include "base/file.h"
#include "base/units.h"

namespace forkd::test {

std::string shell_output(const std::string& script, int fd) {
  const Fd output = make_memory_file("output");
  Child::Options options{.descriptors = {{output.get(), STDOUT_FILENO}}, .environment = {"TZ=UTC"}};
  if (fd >= 0) options.descriptors.push_back({fd, 3});
  const int status = Child({"sh", "-ec", "PATH=$PATH:/usr/sbin:/sbin; " + script}, options).wait();
  std::string text = read_file(cat("/proc/self/fd/", output.get()));
  if (status != 0) fail(ErrorCode::internal, script, " ended with status ", status, ":\n", text);
  return text;
}

void apply_chunk(int disk, const proto::DiskChunk& chunk) {
  std::string blocks(chunk.blocks() * page_bytes, '\0');
  if (ZSTD_decompress(blocks.data(), blocks.size(), chunk.zstd().data(), chunk.zstd().size()) != blocks.size()) {
    fail(ErrorCode::damaged, "a chunk does not hold its blocks");
  }
  write_at(disk, bytes_of(blocks), chunk.first_block() * page_bytes, "the disk");
}

DiskInspector::DiskInspector(Fd disk) : disk_(std::move(disk)) {
  // Some complaints leave the status at zero, but each is a question.
  const std::string report = shell_output("e2fsck -fn /dev/fd/3 2>&1", fd());
  if (report.find('?') != std::string::npos) fail(ErrorCode::damaged, report);
}

std::string DiskInspector::debugfs(const std::string& command) const {
  return shell_output(cat("debugfs -R '", command, "' /dev/fd/3 2>/dev/null"), fd());
}

}  // namespace forkd::test
