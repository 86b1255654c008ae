#include "proto/errors.h"

#include <google/protobuf/stubs/common.h>

namespace forkd {

static_assert(static_cast<int>(ErrorCode::cancelled) == proto::Error::Code_MAX);

proto::Error to_proto(const std::exception& exception) {
  proto::Error error;
  if (const auto* ours = dynamic_cast<const Error*>(&exception)) {
    error.set_code(static_cast<proto::Error::Code>(ours->code()));
  }
  if (const auto* refusal = dynamic_cast<const Refusal*>(&exception)) {
    error.set_resource(refusal->resource());
    error.set_retry_after_ms(refusal->retry_after().count());
  }
  // A reader rejects the whole message if a string is not UTF-8, and errors quote paths that need not be.
  const std::string text = exception.what();
  error.set_message(google::protobuf::internal::IsStructurallyValidUTF8(text) ? text : printable(text));
  return error;
}

Error from_proto(const proto::Error& error) {
  const bool known = proto::Error::Code_IsValid(error.code());
  return {known ? static_cast<ErrorCode>(error.code()) : ErrorCode::internal, error.message()};
}

}  // namespace forkd
