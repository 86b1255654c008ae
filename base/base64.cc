#include "base/base64.h"

#include <openssl/evp.h>

#include <algorithm>
#include <cstdint>

#include "base/error.h"

namespace forkd {

std::string to_base64(std::string_view bytes) {
  std::string text((bytes.size() + 2) / 3 * 4, '\0');
  // It also writes the terminator that a string has anyway.
  ::EVP_EncodeBlock(reinterpret_cast<uint8_t*>(text.data()), reinterpret_cast<const uint8_t*>(bytes.data()),
                    static_cast<int>(bytes.size()));
  return text;
}

std::string from_base64(std::string_view text) {
  std::string padded(text.substr(0, text.find_last_not_of('=') + 1));
  const size_t digits = padded.size();
  // OpenSSL would pass over blanks at the ends, and take = for a digit.
  const bool well_formed = digits % 4 != 1 && padded.find_first_of("= \t\r\n") == std::string::npos;
  std::ranges::replace(padded, '-', '+');
  std::ranges::replace(padded, '_', '/');
  padded.resize((digits + 3) / 4 * 4, '=');
  std::string bytes(padded.size() / 4 * 3, '\0');
  if (!well_formed ||
      ::EVP_DecodeBlock(reinterpret_cast<uint8_t*>(bytes.data()), reinterpret_cast<const uint8_t*>(padded.data()),
                        static_cast<int>(padded.size())) < 0) {
    fail(ErrorCode::invalid_argument, "the base64 is malformed");
  }
  bytes.resize(digits * 3 / 4);
  return bytes;
}

}  // namespace forkd
