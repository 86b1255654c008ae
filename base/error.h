#pragma once

#include <cerrno>
#include <cstdint>
#include <stdexcept>
#include <string>

#include "base/text.h"

namespace forkd {

// The numbers are those of proto::Error::Code.
enum class ErrorCode : uint8_t {
  internal = 0,
  invalid_argument = 1,
  not_found = 2,
  conflict = 3,
  exhausted = 4,
  unsupported = 5,
  damaged = 6,
  guest_failed = 7,
  timeout = 8,
  unavailable = 9,
  permission_denied = 10,
  cancelled = 11,
};

// Any failure that a user may get to see. The message names the operation, the object and the cause.
class Error : public std::runtime_error {
 public:
  Error(ErrorCode code, const std::string& message) : std::runtime_error(message), code_(code) {}
  ErrorCode code() const { return code_; }

 private:
  ErrorCode code_;
};

template <typename... Parts>
[[noreturn]] void fail(ErrorCode code, const Parts&... parts) {
  throw Error(code, cat(parts...));
}

// Throws "cannot <operation>: <cause>". Lack of memory, disk or descriptors is ErrorCode::exhausted.
[[noreturn]] void fail_errno(int number, std::string_view operation);

// Passes a system call's result through, or throws if it is negative: check(::fsync(fd), "sync ", name).
template <std::signed_integral Result, typename... Parts>
Result check(Result result, const Parts&... operation) {
  if (result < 0) {
    const int number = errno;
    fail_errno(number, cat(operation...));
  }
  return result;
}

// Repeats a system call that a signal interrupted.
template <typename Call>
auto retry_interrupted(Call call) {
  for (;;) {
    const auto result = call();
    if (result >= 0 || errno != EINTR) return result;
  }
}

}  // namespace forkd
