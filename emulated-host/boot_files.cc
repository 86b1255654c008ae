#include "emulated-host/boot_files.h"

#include <asm/bootparam.h>
#include <lzma.h>
#include <zstd.h>

#include <cstring>
#include <filesystem>
#include <memory>
#include <vector>

#include "base/error.h"
#include "base/file.h"
#include "base/install_paths.h"
#include "base/module_index.h"
#include "base/units.h"
#include "snapshot/image/cpio.h"

namespace forkd::emulated {
namespace {

std::string read_built_file(const std::string& path) {
  if (!std::filesystem::exists(path)) fail(ErrorCode::not_found, path, " is missing; run tools/build");
  return read_file(path);
}

[[noreturn]] void fail_to_unpack(const std::string& path) {
  fail(ErrorCode::damaged, "cannot unpack ", path, "; remove the kernel's folder and run tools/fetch-kernel");
}

// Documentation/arch/x86/boot.rst gives the layout.
std::string_view payload_of(std::string_view image, const std::string& path) {
  constexpr size_t sector_bytes = 512;
  boot_params parameters{};
  if (image.size() < sizeof parameters) fail_to_unpack(path);
  std::memcpy(&parameters, image.data(), sizeof parameters);
  const size_t start = (parameters.hdr.setup_sects + 1) * sector_bytes + parameters.hdr.payload_offset;
  if (start > image.size()) fail_to_unpack(path);
  return image.substr(start, parameters.hdr.payload_length);
}

std::string unpack_module(const std::string& path) {
  const std::string packed = read_built_file(path);
  lzma_stream stream{};
  const std::unique_ptr<lzma_stream, void (*)(lzma_stream*)> owner(&stream, ::lzma_end);
  lzma_ret result = ::lzma_stream_decoder(&stream, UINT64_MAX, 0);
  stream.next_in = reinterpret_cast<const uint8_t*>(packed.data());
  stream.avail_in = packed.size();
  std::string module;
  while (result == LZMA_OK) {
    module.resize(stream.total_out + mib);
    stream.next_out = reinterpret_cast<uint8_t*>(&module[stream.total_out]);
    stream.avail_out = mib;
    result = ::lzma_code(&stream, LZMA_FINISH);
  }
  if (result != LZMA_STREAM_END) fail_to_unpack(path);
  module.resize(stream.total_out);
  return module;
}

// The paths of the named modules and of all that they need, in an order in which they load.
std::vector<std::string> module_paths(const std::string& folder, const std::vector<std::string_view>& names) {
  const std::string table = read_built_file(folder + "/modules.dep");
  std::vector<std::string> paths;
  for (const auto name : names) {
    if (!add_module_files(name, table, paths)) {
      fail(ErrorCode::unsupported, "the kernel in ", folder, " has no module ", name);
    }
  }
  for (std::string& path : paths) path = cat(folder, "/", path);
  return paths;
}

}  // namespace

Fd unpack_kernel(const std::string& kernel_dir) {
  const std::string path = kernel_dir + "/vmlinuz";
  const std::string image = read_built_file(path);
  const std::string_view payload = payload_of(image, path);

  Fd kernel = make_memory_file("vmlinux");
  const std::unique_ptr<ZSTD_DCtx, size_t (*)(ZSTD_DCtx*)> context(::ZSTD_createDCtx(), ::ZSTD_freeDCtx);
  if (!context) throw std::bad_alloc();
  ZSTD_inBuffer input{payload.data(), payload.size(), 0};
  std::vector<std::byte> buffer(mib);
  for (size_t expected = 1; expected != 0;) {
    ZSTD_outBuffer output{buffer.data(), buffer.size(), 0};
    expected = ::ZSTD_decompressStream(context.get(), &output, &input);
    const bool starved = expected != 0 && input.pos == input.size && output.pos == 0;
    if (::ZSTD_isError(expected) != 0 || starved) fail_to_unpack(path);
    write_all(kernel.get(), std::span(buffer).first(output.pos), "the unpacked kernel");
  }
  return kernel;
}

Fd make_initramfs(const std::string& kernel_dir, const Job& job, const FileCopies& daemon_files) {
  image::CpioWriter archive;
  archive.add_file("init", read_built_file(shared_file("forkd-emulated-init")), 0755);
  archive.add_character_device("dev/console", 5, 1);
  archive.add_file(job_file, encode_job(job));
  for (const auto& [inner, outer] : daemon_files)
    archive.add_file(daemon_root_folder + inner, read_built_file(outer), 0755);

  const std::vector<std::string_view> modules{"kvm-amd", job.is_daemon ? "virtio_blk" : "overlay", "virtio_balloon"};
  int position = 100;  // Numbers of equal length sort as text.
  for (const auto& path : module_paths(kernel_dir + "/modules", modules)) {
    const std::string name = std::filesystem::path(path).stem();
    archive.add_file(cat(modules_folder, "/", position++, "-", name), unpack_module(path));
  }
  return make_sealed_file("initramfs", archive.finish());
}

}  // namespace forkd::emulated
