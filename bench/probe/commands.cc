#include "bench/probe/commands.h"

#include "bench/probe/cpu.h"

namespace forkd::probe {
namespace {

constexpr uint64_t page_bytes = 4096, page_words = page_bytes / sizeof(uint64_t);
constexpr uint32_t bad_usage = 2, no_such_command = 127;

bool same(Bytes left, Bytes right) {
  if (left.size() != right.size()) return false;
  for (size_t i = 0; i < left.size(); ++i) {
    if (left[i] != right[i]) return false;
  }
  return true;
}

bool parse_number(Bytes text, uint64_t& value) {
  constexpr size_t most_digits = 9;
  value = 0;
  for (const char digit : text) {
    if (digit < '0' || digit > '9') return false;
    value = value * 10 + (digit - '0');
  }
  return !text.empty() && text.size() <= most_digits;
}

void print_line(Writer& output, uint64_t number) {
  uint64_t unit = 1;
  while (number / unit >= 10) unit *= 10;
  for (; unit > 0; unit /= 10) output.byte('0' + number / unit % 10);
  output.byte('\n');
}

volatile uint64_t* page_at(uint64_t number) {
  constexpr uint64_t first_page = 2 << 20, hole_start = uint64_t{3} << 30, hole_bytes = 1 << 30;
  const uint64_t offset = first_page + number * page_bytes;
  // NOLINTNEXTLINE(performance-no-int-to-ptr): memory is identity-mapped
  return reinterpret_cast<volatile uint64_t*>(offset < hole_start ? offset : offset + hole_bytes);
}

// `mask` chooses which bits vary, and so how well the page compresses.
void write_page(uint64_t number, uint64_t seed, uint64_t mask) {
  volatile uint64_t* words = page_at(number);
  const uint64_t stream = mix(seed, number);
  for (uint64_t i = 0; i < page_words; ++i) words[i] = mix(stream, i) & mask;
}

uint64_t mixed_mask(uint64_t number) {
  constexpr uint64_t pages_alike = 8, text_like = 0x0303030303030303;
  constexpr std::array<uint64_t, 4> masks{UINT64_MAX, text_like, text_like, 0};
  return masks[number / pages_alike % masks.size()];
}

uint32_t run_page_command(const Guest& guest, std::span<const Bytes> argv, Writer& output) {
  const bool writes = same(argv[0], literal("write")), fills = same(argv[0], literal("fill"));
  const bool sums = same(argv[0], literal("checksum"));
  if (!writes && !fills && !sums && !same(argv[0], literal("read"))) {
    output.raw(literal("probe: no such command\n"));
    return no_such_command;
  }
  const size_t required = writes || fills ? 3 : 2;
  std::array<uint64_t, 4> numbers{0, 0, 1, 1};
  bool valid = argv.size() == required + 1 || argv.size() == required + 2;
  for (size_t i = 1; valid && i < argv.size(); ++i) valid = parse_number(argv[i], numbers[i - 1]);
  const uint64_t first = numbers[0], count = numbers[1], seed = numbers[2], stride = numbers[required];
  if (!valid || (count > 0 && first + (count - 1) * stride >= guest.pages)) {
    output.raw(literal("probe: wrong arguments, or pages beyond its memory\n"));
    return bad_usage;
  }

  uint64_t digest = 0;
  for (uint64_t i = 0; i < count; ++i) {
    const uint64_t number = first + i * stride;
    if (writes || fills) {
      write_page(number, seed, seed == 0 ? 0 : fills ? mixed_mask(number) : UINT64_MAX);
    } else {
      for (uint64_t word = 0; word < (sums ? page_words : 1); ++word) digest = mix(digest, page_at(number)[word]);
    }
  }
  if (sums) print_line(output, digest);
  return 0;
}

}  // namespace

uint64_t mix(uint64_t digest, uint64_t word) {
  constexpr uint64_t odd_multiplier = 0x9e3779b97f4a7c15;
  const uint64_t product = (digest + word + 1) * odd_multiplier;
  const uint64_t again = (product ^ product >> 32) * odd_multiplier;
  return again ^ again >> 29;
}

uint32_t run_command(const Guest& guest, std::span<const Bytes> argv, Writer& output) {
  if (same(argv[0], literal("ping"))) {
    output.raw(literal("pong\n"));
  } else if (same(argv[0], literal("identity"))) {
    print_line(output.raw(guest.hostname.bytes()).byte(' '), guest.entropy_digest);
  } else if (same(argv[0], literal("pages"))) {
    print_line(output, guest.pages);
  } else if (same(argv[0], literal("crash"))) {
    crash();
  } else if (same(argv[0], literal("spin"))) {
    for (;;) __builtin_ia32_pause();
  } else {
    return run_page_command(guest, argv, output);
  }
  return 0;
}

}  // namespace forkd::probe
