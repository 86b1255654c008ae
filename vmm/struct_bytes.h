#pragma once

#include <cstring>
#include <string>
#include <string_view>

#include "base/error.h"

// The structures of KVM and virtio as bytes, for saved state and configuration spaces.
namespace forkd::vmm {

template <typename T>
std::string struct_bytes(const T& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

template <typename T>
T struct_from(const std::string& bytes, std::string_view what) {
  if (bytes.size() != sizeof(T)) fail(ErrorCode::damaged, "the saved ", what, " has the wrong size");
  T value;
  std::memcpy(&value, bytes.data(), sizeof value);
  return value;
}

}  // namespace forkd::vmm
