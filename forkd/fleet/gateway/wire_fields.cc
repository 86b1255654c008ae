#include "forkd/fleet/gateway/wire_fields.h"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/message_lite.h>
#include <google/protobuf/wire_format_lite.h>

#include "base/error.h"

namespace forkd::fleet {

void append_encoded_fields(google::protobuf::MessageLite& message, std::string_view fields) {
  // Every message passes on the fields that it does not know, but only proto2 generates an accessor for them.
  struct Accessor : google::protobuf::MessageLite {
    using MessageLite::_internal_metadata_;
  };
  (message.*&Accessor::_internal_metadata_).mutable_unknown_fields<std::string>()->append(fields);
}

std::optional<WireReader::Field> WireReader::next() {
  using Format = google::protobuf::internal::WireFormatLite;
  if (rest_.empty()) return {};
  google::protobuf::io::CodedInputStream input(reinterpret_cast<const uint8_t*>(rest_.data()),
                                               static_cast<int>(rest_.size()));
  const uint32_t tag = input.ReadTag();
  Field field{.number = Format::GetTagFieldNumber(tag)};
  int size = 0;
  bool whole = false;
  if (Format::GetTagWireType(tag) == Format::WIRETYPE_VARINT) {
    whole = input.ReadVarint64(&field.integer);
  } else if (Format::GetTagWireType(tag) == Format::WIRETYPE_LENGTH_DELIMITED) {
    whole = input.ReadVarintSizeAsInt(&size) && input.Skip(size);
  } else {
    whole = Format::SkipField(&input, tag);
  }
  if (!whole || field.number == 0) fail(ErrorCode::unavailable, "a node's reply is malformed");
  field.encoded = rest_.substr(0, input.CurrentPosition());
  field.contents = field.encoded.substr(field.encoded.size() - size);
  rest_.remove_prefix(field.encoded.size());
  return field;
}

}  // namespace forkd::fleet
