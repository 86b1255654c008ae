#include "snapshot/image/disk_chunks.h"

#include <unistd.h>

#include <algorithm>
#include <vector>

#include "base/error.h"
#include "base/file.h"
#include "snapshot/format/chunk.h"

namespace forkd::image {

void read_disk_chunks(int fd, const std::function<void(proto::DiskChunk)>& visit) {
  using snapshot::max_chunk_bytes;
  // The daemon stores these frames as they are, so this is worth a little more time than a commit can spend.
  constexpr int zstd_level = 3;
  snapshot::ChunkEncoder encoder(zstd_level);

  const uint64_t size = file_size(fd) / page_bytes * page_bytes;
  std::vector<std::byte> buffer(max_chunk_bytes);
  for (uint64_t offset = 0; offset < size; offset += max_chunk_bytes) {
    const off_t data = ::lseek(fd, static_cast<off_t>(offset), SEEK_DATA);
    if (data < 0 && errno == ENXIO) break;
    offset = check(data, "search the disk image") / max_chunk_bytes * max_chunk_bytes;
    const auto window = std::span(buffer).first(std::min(max_chunk_bytes, size - offset));
    read_at(fd, window, offset, "the disk image");

    for (size_t begin = 0; begin < window.size();) {
      size_t end = begin;
      while (end < window.size() && !snapshot::is_zero(window.subspan(end, page_bytes))) end += page_bytes;
      if (end > begin) {
        proto::DiskChunk chunk;
        chunk.set_first_block((offset + begin) / page_bytes);
        chunk.set_blocks((end - begin) / page_bytes);
        *chunk.mutable_zstd() = text_of(encoder.compress(window.subspan(begin, end - begin)));
        visit(std::move(chunk));
      }
      begin = end + page_bytes;
    }
  }
}

}  // namespace forkd::image
