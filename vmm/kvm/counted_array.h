#pragma once

#include <cstdint>
#include <cstring>
#include <span>
#include <vector>

namespace forkd::vmm {

// A header that is followed by an array. C++ lays out the kernel's flexible array members differently from C, so
// the entries are found from the header's size as the ABI gives it.
template <typename Entry, size_t header_bytes>
class CountedArray {
 public:
  explicit CountedArray(size_t count) : words_((header_bytes + count * sizeof(Entry)) / sizeof(uint64_t) + 1) {
    const auto narrow = static_cast<uint32_t>(count);
    std::memcpy(words_.data(), &narrow, sizeof narrow);
  }

  void* get() { return words_.data(); }

  // As many as the header now counts.
  std::span<Entry> entries() {
    uint32_t count = 0;
    std::memcpy(&count, words_.data(), sizeof count);
    return {reinterpret_cast<Entry*>(reinterpret_cast<std::byte*>(words_.data()) + header_bytes), count};
  }

 private:
  std::vector<uint64_t> words_;
};

}  // namespace forkd::vmm
