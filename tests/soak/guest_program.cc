// The only program in the soak's Linux image. A cell is a file that holds a seed and that seed's pattern.
//
//   soak-guest write PATH SEED   replaces a cell, atomically and with fsync
//   soak-guest read PATH...      prints each cell's seed, 0 if there is no such file, or "wrong"
//   soak-guest sync FOLDER...    makes durable what a reader can see in those that exist

#include <fcntl.h>

#include <cstdio>
#include <cstring>
#include <filesystem>
#include <vector>

#include "base/error.h"
#include "base/file.h"
#include "base/units.h"
#include "tests/linux/tool/pattern.h"

namespace forkd::test {
namespace {

std::string cell_bytes(uint64_t seed) {
  std::vector<uint64_t> words(64 * kib / sizeof(uint64_t));
  fill_pattern(words, seed);
  words.front() = seed;
  return std::string(text_of(std::as_bytes(std::span(words))));
}

std::string seed_in_cell(const std::string& path) {
  if (!std::filesystem::exists(path)) return "0";
  // So that the bytes come from the disk.
  if (const int number = ::posix_fadvise(open_file(path, O_RDONLY).get(), 0, 0, POSIX_FADV_DONTNEED); number != 0) {
    fail_errno(number, cat("evict ", path));
  }
  const std::string bytes = read_file(path);
  uint64_t seed = 0;
  std::memcpy(&seed, bytes.data(), std::min(bytes.size(), sizeof seed));
  return bytes == cell_bytes(seed) ? cat(seed) : "wrong";
}

void act_on_cells(const std::string& verb, const std::vector<std::string>& words) {
  if (verb == "write") return replace_file(words.at(0), cell_bytes(std::stoull(words.at(1))));
  for (const std::string& path : words) {
    if (verb == "read") std::printf("%s ", seed_in_cell(path).c_str());
    if (verb == "sync" && std::filesystem::exists(path)) sync_folder(path);
  }
}

}  // namespace
}  // namespace forkd::test

int main(int argc, char** argv) {
  if (argc < 2) return 2;
  try {
    forkd::test::act_on_cells(argv[1], {argv + 2, argv + argc});
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "soak-guest: %s\n", error.what());
    return 1;
  }
}
