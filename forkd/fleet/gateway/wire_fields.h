#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace google::protobuf {
class MessageLite;
}

// Protobuf fields as bytes. A gateway routes replies and merges lists without parsing them, since a parsed sandbox with
// many labels takes ten times the memory, and far more time.
namespace forkd::fleet {

// The message gets these fields only when it is serialised. Its accessors do not show them.
void append_encoded_fields(google::protobuf::MessageLite& message, std::string_view fields);

// Steps through the fields of a serialised message.
class WireReader {
 public:
  struct Field {
    int number = 0;
    uint64_t integer = 0;       // The value of an integer or a bool.
    std::string_view contents;  // The value of a string or a message.
    std::string_view encoded;   // The whole field, with its tag.
  };

  explicit WireReader(std::string_view message = {}) : rest_(message) {}

  // Returns nothing at the end of the message. Throws ErrorCode::unavailable if the message is malformed.
  std::optional<Field> next();

 private:
  std::string_view rest_;
};

}  // namespace forkd::fleet
