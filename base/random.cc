#include "base/random.h"

#include <sys/random.h>

#include "base/error.h"

namespace forkd {

void fill_random(std::span<std::byte> buffer) {
  while (!buffer.empty()) {
    const auto count = retry_interrupted([&] { return ::getrandom(buffer.data(), buffer.size(), 0); });
    buffer = buffer.subspan(check(count, "get random bytes"));
  }
}

std::string random_bytes(size_t count) {
  std::string bytes(count, '\0');
  fill_random(std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

uint64_t random_u64() {
  uint64_t value = 0;
  fill_random(std::as_writable_bytes(std::span(&value, 1)));
  return value;
}

std::string random_id() {
  return to_hex(random_bytes(sizeof(uint64_t)));
}

}  // namespace forkd
