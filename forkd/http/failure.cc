#include "forkd/http/failure.h"

#include "proto/errors.h"

namespace forkd::http {
namespace {

Status status_for(ErrorCode code) {
  switch (code) {
    case ErrorCode::invalid_argument:
      return Status::bad_request;
    case ErrorCode::not_found:
      return Status::not_found;
    case ErrorCode::conflict:
    case ErrorCode::cancelled:
      return Status::conflict;
    case ErrorCode::exhausted:
      return Status::too_many_requests;
    case ErrorCode::unsupported:
      return Status::not_implemented;
    case ErrorCode::timeout:
      return Status::gateway_timeout;
    case ErrorCode::unavailable:
      return Status::unavailable;
    case ErrorCode::permission_denied:
      return Status::forbidden;
    default:
      return Status::internal;
  }
}

}  // namespace

Failure Failure::from(const std::exception& exception) {
  if (const auto* failure = dynamic_cast<const Failure*>(&exception)) return *failure;
  const auto* error = dynamic_cast<const Error*>(&exception);
  Failure failure(error == nullptr ? Status::internal : status_for(error->code()), exception.what());
  if (const auto* refusal = dynamic_cast<const Refusal*>(&exception)) failure.retry_after = refusal->retry_after();
  return failure;
}

}  // namespace forkd::http
