#include "base/units.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cmath>
#include <optional>
#include <span>

#include "base/error.h"

namespace forkd {
namespace {

struct Unit {
  std::string_view name;
  double factor;
};

// Keeps every result exact in a double, and far from the end of a 64-bit integer.
constexpr double largest_quantity = 0x1p53;

std::string_view without_leading_spaces(std::string_view text) {
  return text.substr(std::min(text.find_first_not_of(' '), text.size()));
}

// Takes one number and its unit off the front of `text`.
std::optional<double> take_quantity(std::string_view& text, std::span<const Unit> units) {
  text = without_leading_spaces(text);
  double number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number, std::chars_format::fixed);
  if (error != std::errc() || !std::isfinite(number) || std::signbit(number)) return std::nullopt;
  text = without_leading_spaces(text.substr(end - text.data()));

  std::string name;
  for (; !text.empty() && std::isalpha(static_cast<unsigned char>(text.front())) != 0; text.remove_prefix(1)) {
    name += static_cast<char>(std::tolower(static_cast<unsigned char>(text.front())));
  }
  text = without_leading_spaces(text);
  const auto unit = std::ranges::find(units, name, &Unit::name);
  if (unit == units.end() || (name.empty() && !text.empty())) return std::nullopt;
  return number * unit->factor;
}

}  // namespace

uint64_t parse_size(std::string_view text) {
  static constexpr auto units = std::to_array<Unit>({{"", 1},
                                                     {"b", 1},
                                                     {"k", kib},
                                                     {"kb", kib},
                                                     {"ki", kib},
                                                     {"kib", kib},
                                                     {"m", mib},
                                                     {"mb", mib},
                                                     {"mi", mib},
                                                     {"mib", mib},
                                                     {"g", gib},
                                                     {"gb", gib},
                                                     {"gi", gib},
                                                     {"gib", gib},
                                                     {"t", kib * gib},
                                                     {"tb", kib * gib},
                                                     {"ti", kib * gib},
                                                     {"tib", kib * gib}});
  std::string_view rest = text;
  const auto bytes = take_quantity(rest, units);
  if (!bytes || !rest.empty() || *bytes > largest_quantity) {
    fail(ErrorCode::invalid_argument, "'", printable(text), "' is not a size; write it like 512M or 1.5G");
  }
  return std::llround(*bytes);
}

std::chrono::milliseconds parse_duration(std::string_view text) {
  static constexpr auto units = std::to_array<Unit>(
      {{"", 1e3}, {"ms", 1}, {"s", 1e3}, {"m", 60e3}, {"min", 60e3}, {"h", 3600e3}, {"d", 86400e3}});
  // Any duration can then be added to a clock that counts nanoseconds.
  constexpr double longest_ms = 100 * 365 * 86400e3;
  std::string_view rest = text;
  double total_ms = 0;
  do {
    const auto part = take_quantity(rest, units);
    if (!part || total_ms + *part > longest_ms) {
      fail(ErrorCode::invalid_argument, "'", printable(text), "' is not a duration; write it like 30s, 5m or 1h30m");
    }
    total_ms += *part;
  } while (!rest.empty());
  return std::chrono::milliseconds(static_cast<int64_t>(std::ceil(total_ms)));
}

std::string format_size(uint64_t bytes) {
  constexpr auto names = std::to_array<std::string_view>({"B", "KiB", "MiB", "GiB", "TiB"});
  size_t unit = 0;
  auto amount = static_cast<double>(bytes);
  for (; amount >= kib && unit + 1 < names.size(); ++unit) amount /= kib;
  const auto tenths = std::llround(amount * 10);
  return tenths % 10 == 0 ? cat(tenths / 10, " ", names[unit]) : cat(tenths / 10, ".", tenths % 10, " ", names[unit]);
}

uint64_t unix_time_ns() {
  return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
}

}  // namespace forkd
