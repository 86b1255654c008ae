#pragma once

#include <chrono>
#include <exception>

#include "base/error.h"
#include "proto/error.pb.h"

// Carries errors across a wire.
namespace forkd {

// Admission control has no room for a request.
class Refusal : public Error {
 public:
  Refusal(std::string resource, const std::string& message, std::chrono::milliseconds retry_after)
      : Error(ErrorCode::exhausted, message), resource_(std::move(resource)), retry_after_(retry_after) {}

  const std::string& resource() const { return resource_; }
  // Zero if the same request can never succeed.
  std::chrono::milliseconds retry_after() const { return retry_after_; }

 private:
  std::string resource_;
  std::chrono::milliseconds retry_after_;
};

proto::Error to_proto(const std::exception& exception);
Error from_proto(const proto::Error& error);

}  // namespace forkd
