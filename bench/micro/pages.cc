// What the page server and a capture do for each chunk.
#include <benchmark/benchmark.h>

#include <algorithm>
#include <random>

#include "snapshot/format/index.h"

namespace forkd::bench {
namespace {

// Each byte has that many random bits: 2 compress about as well as program text, and 8 not at all.
std::vector<std::byte> chunk_with_bits(int64_t bits) {
  std::mt19937 random(1);  // NOLINT(cert-msc32-c,cert-msc51-cpp): the same bytes in each run
  std::vector<std::byte> pages(snapshot::max_chunk_bytes);
  std::ranges::generate(pages, [&] { return static_cast<std::byte>(random() % (1U << bits)); });
  return pages;
}

void count_chunks(benchmark::State& state) {
  state.SetBytesProcessed(state.iterations() * static_cast<int64_t>(snapshot::max_chunk_bytes));
}

void encode_chunk(benchmark::State& state) {
  const std::vector<std::byte> pages = chunk_with_bits(state.range(0));
  snapshot::ChunkEncoder encoder;
  while (state.KeepRunning()) benchmark::DoNotOptimize(snapshot::hash_chunk(encoder.encode(pages).bytes));
  count_chunks(state);
}
BENCHMARK(encode_chunk)->Arg(2)->Arg(8);

void check_and_decode_chunk(benchmark::State& state) {
  const std::vector<std::byte> pages = chunk_with_bits(state.range(0));
  snapshot::ChunkEncoder encoder;
  const snapshot::EncodedChunk stored = encoder.encode(pages);
  const snapshot::ChunkEntry entry{.hash = snapshot::hash_chunk(stored.bytes),
                                   .size = static_cast<uint32_t>(stored.bytes.size()),
                                   .pages = snapshot::max_chunk_pages,
                                   .encoding = stored.encoding};
  snapshot::ChunkDecoder decoder;
  while (state.KeepRunning()) benchmark::DoNotOptimize(decoder.decode(entry, stored.bytes));
  count_chunks(state);
}
BENCHMARK(check_and_decode_chunk)->Arg(2)->Arg(8);

void test_for_zeros(benchmark::State& state) {
  const std::vector<std::byte> pages(snapshot::max_chunk_bytes);
  while (state.KeepRunning()) benchmark::DoNotOptimize(snapshot::is_zero(pages));
  count_chunks(state);
}
BENCHMARK(test_for_zeros);

// The argument is the number of chunks: 8,192 make 512 MiB.
void find_page_in_index(benchmark::State& state) {
  constexpr uint32_t pages = snapshot::max_chunk_pages;
  std::vector<snapshot::Extent> extents(state.range(0));
  for (uint32_t chunk = 0; chunk < extents.size(); ++chunk) extents[chunk] = {chunk * pages, chunk, pages, 0};
  constexpr uint64_t far_prime = 1'000'003;
  for (uint64_t page = 0; state.KeepRunning(); page = (page + far_prime) % (extents.size() * pages)) {
    benchmark::DoNotOptimize(snapshot::extents_from(extents, page));
  }
}
BENCHMARK(find_page_in_index)->Arg(8192)->Arg(524'288);

}  // namespace
}  // namespace forkd::bench
