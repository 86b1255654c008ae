#pragma once

#include "base/error.h"
#include "snapshot/format/checked_file.h"

namespace forkd::snapshot {

// The Protobuf message in a checked file of settings, or an empty one if there is no file. `remedy` is what to do
// after removing a damaged file.
template <typename Message>
Message read_message_file(const std::string& path, FileType type, std::string_view remedy) {
  Message message;
  try {
    if (!message.ParseFromString(read_checked_file(path, type).payload))
      fail(ErrorCode::damaged, path, " is malformed");
  } catch (const Error& error) {
    if (error.code() == ErrorCode::not_found) return message;
    fail(error.code(), error.what(), "; restore the file, or remove it and ", remedy);
  }
  return message;
}

}  // namespace forkd::snapshot
