#include "forkd/e2b/text.h"

#include <google/protobuf/stubs/common.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <ctime>

#include "base/error.h"
#include "base/number.h"

namespace forkd::e2b {

std::string format_time(int64_t unix_ns) {
  using namespace std::chrono;
  const auto precise = floor<microseconds>(nanoseconds(unix_ns));
  const time_t whole = floor<seconds>(precise).count();
  tm parts{};
  ::gmtime_r(&whole, &parts);
  std::array<char, 32> text{};
  std::strftime(text.data(), text.size(), "%FT%T.", &parts);
  // The added second keeps the zeros at the front.
  return cat(text.data(), cat((precise - seconds(whole) + 1s).count()).substr(1), "Z");
}

uint64_t parse_time(const std::string& text) {
  constexpr size_t fraction_digits = 9;
  constexpr int64_t latest_seconds = std::chrono::floor<std::chrono::seconds>(std::chrono::nanoseconds::max()).count();
  tm parts{}, zone{};
  const char* rest = ::strptime(text.c_str(), "%Y-%m-%dT%H:%M:%S", &parts);
  std::string fraction;
  if (rest != nullptr && *rest == '.') {
    while (*++rest >= '0' && *rest <= '9') fraction += *rest;
  }
  if (rest != nullptr) rest = ::strptime(rest, "%z", &zone);
  if (rest == nullptr || *rest != '\0') {
    fail(ErrorCode::invalid_argument, "'", printable(text), "' is not a time such as 2025-01-31T12:00:00Z");
  }
  fraction.resize(fraction_digits, '0');
  const uint64_t seconds = std::clamp<int64_t>(::timegm(&parts) - zone.tm_gmtoff, 0, latest_seconds);
  return seconds * std::nano::den + parse_number<uint64_t>(fraction).value();
}

std::string as_utf8(std::string_view bytes) {
  const bool valid = google::protobuf::internal::IsStructurallyValidUTF8(bytes.data(), static_cast<int>(bytes.size()));
  return valid ? std::string(bytes) : printable(bytes);
}

}  // namespace forkd::e2b
