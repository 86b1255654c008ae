#include "tools/forkctl/commands/volume_archive.h"

#include <zstd.h>

#include <array>
#include <new>

#include "base/error.h"
#include "base/units.h"

namespace forkd::forkctl {
namespace {

constexpr uint32_t volume_archive_version = 1;
constexpr size_t archive_piece_bytes = 1 * mib;

// A skippable frame (RFC 8878, section 3.1.2), so that plain zstd gives the disk image.
struct ArchiveHeader {
  uint32_t frame_magic = ZSTD_MAGIC_SKIPPABLE_START;
  uint32_t frame_bytes = sizeof(ArchiveHeader) - 2 * sizeof(uint32_t);
  std::array<char, 8> magic{'F', 'O', 'R', 'K', 'D', 'V', 'A', 'R'};
  uint32_t version = volume_archive_version;
  uint32_t reserved = 0;
  uint64_t size_bytes = 0;
};

size_t checked_compression(size_t result) {
  if (ZSTD_isError(result) != 0) fail(ErrorCode::internal, "cannot compress the volume: ", ZSTD_getErrorName(result));
  return result;
}

std::string_view zero_piece() {
  static const std::string zeros(archive_piece_bytes, '\0');
  return zeros;
}

void pass_on_all_but_zeros(uint64_t offset, std::string_view bytes, const client::TakeVolumeData& take) {
  const auto is_zero = [&](size_t at) { return zero_piece().starts_with(bytes.substr(at, page_bytes)); };
  for (size_t start = 0; start < bytes.size(); start += page_bytes) {
    size_t end = start;
    while (end < bytes.size() && !is_zero(end)) end += page_bytes;
    if (end > start) take(offset + start, bytes.substr(start, end - start));
    start = end;
  }
}

}  // namespace

VolumeArchiveWriter::VolumeArchiveWriter(int file, uint64_t size_bytes)
    : file_(file),
      size_bytes_(size_bytes),
      context_(ZSTD_createCCtx(), ZSTD_freeCCtx),
      buffer_(ZSTD_CStreamOutSize(), '\0') {
  if (!context_) throw std::bad_alloc();
  checked_compression(ZSTD_CCtx_setParameter(context_.get(), ZSTD_c_checksumFlag, 1));
  checked_compression(ZSTD_CCtx_setPledgedSrcSize(context_.get(), size_bytes));
  const ArchiveHeader header{.size_bytes = size_bytes};
  write_all(file_, std::as_bytes(std::span(&header, 1)), "the archive");
}

void VolumeArchiveWriter::compress(std::string_view bytes, bool last) {
  ZSTD_inBuffer input{bytes.data(), bytes.size(), 0};
  for (bool done = false; !done;) {
    ZSTD_outBuffer output{buffer_.data(), buffer_.size(), 0};
    const size_t left =
        checked_compression(ZSTD_compressStream2(context_.get(), &output, &input, last ? ZSTD_e_end : ZSTD_e_continue));
    write_all(file_, bytes_of(buffer_).first(output.pos), "the archive");
    done = last ? left == 0 : input.pos == input.size;
  }
  reached_ += bytes.size();
}

void VolumeArchiveWriter::fill_to(uint64_t offset) {
  while (reached_ < offset) compress(zero_piece().substr(0, offset - reached_), false);
}

void VolumeArchiveWriter::add(uint64_t offset, std::string_view bytes) {
  fill_to(offset);
  compress(bytes, false);
}

void VolumeArchiveWriter::finish() {
  fill_to(size_bytes_);
  compress({}, true);
}

VolumeArchiveReader::VolumeArchiveReader(int file, std::string name) : file_(file), name_(std::move(name)) {
  ArchiveHeader header;
  if (read_fully(file_, std::as_writable_bytes(std::span(&header, 1)), name_) != sizeof header ||
      header.magic != ArchiveHeader().magic) {
    fail(ErrorCode::invalid_argument, name_, " is not what `forkctl volume export` writes");
  }
  if (header.version > volume_archive_version) fail(ErrorCode::unsupported, name_, " needs a newer version of forkd");
  size_bytes_ = header.size_bytes;
}

void VolumeArchiveReader::read(const client::TakeVolumeData& take) const {
  const std::unique_ptr<ZSTD_DCtx, size_t (*)(ZSTD_DCtx*)> context(ZSTD_createDCtx(), ZSTD_freeDCtx);
  if (!context) throw std::bad_alloc();
  std::string stored(ZSTD_DStreamInSize(), '\0'), blocks(archive_piece_bytes, '\0');
  ZSTD_inBuffer input{stored.data(), 0, 0};
  ZSTD_outBuffer output{blocks.data(), blocks.size(), 0};
  uint64_t offset = 0;
  for (bool complete = false; !complete;) {
    const size_t left = ZSTD_decompressStream(context.get(), &output, &input);
    if (ZSTD_isError(left) != 0) fail(ErrorCode::damaged, name_, " is damaged: ", ZSTD_getErrorName(left));
    complete = left == 0;
    if (complete || output.pos == output.size) {
      pass_on_all_but_zeros(offset, std::string_view(blocks).substr(0, output.pos), take);
      offset += std::exchange(output.pos, 0);
    } else if (input.pos == input.size) {
      input = {stored.data(), read_fully(file_, std::as_writable_bytes(std::span(stored)), name_), 0};
      if (input.size == 0) fail(ErrorCode::damaged, name_, " is cut short");
    }
  }
  if (offset != size_bytes_) fail(ErrorCode::damaged, name_, " does not hold as much as its header says");
}

}  // namespace forkd::forkctl
