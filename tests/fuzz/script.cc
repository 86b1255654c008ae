#include "tests/fuzz/script.h"

#include <cstring>

namespace forkd::fuzz {
namespace {

constexpr unsigned form_bits = 3, varint_bits = 7, varint_continues = 0x80;

std::string varint(uint64_t number) {
  std::string bytes;
  for (; number >= varint_continues; number >>= varint_bits) bytes += static_cast<char>(number | varint_continues);
  return bytes + static_cast<char>(number);
}

bool take_varint(std::string_view& input, uint64_t& number) {
  for (unsigned shift = 0; shift < 64 && !input.empty(); shift += varint_bits) {
    const auto byte = static_cast<uint8_t>(input.front());
    input.remove_prefix(1);
    number |= uint64_t{byte & ~varint_continues} << shift;
    if (byte < varint_continues) return true;
  }
  return false;
}

size_t fixed_bytes(Step::Form form) {
  return form == Step::Form::fixed64 ? sizeof(uint64_t) : sizeof(uint32_t);
}

bool take_step(std::string_view& input, Step& taken) {
  uint64_t tag = 0, length = 0;
  if (!take_varint(input, tag) || tag > UINT32_MAX) return false;
  taken = {.kind = static_cast<uint32_t>(tag >> form_bits), .form = static_cast<Step::Form>(tag % (1 << form_bits))};
  switch (taken.form) {
    case Step::Form::varint:
      return take_varint(input, taken.number);
    case Step::Form::bytes:
      if (!take_varint(input, length) || length > input.size()) return false;
      taken.bytes = input.substr(0, length);
      input.remove_prefix(length);
      return true;
    case Step::Form::fixed64:
    case Step::Form::fixed32:
      if (fixed_bytes(taken.form) > input.size()) return false;
      std::memcpy(&taken.number, input.data(), fixed_bytes(taken.form));
      input.remove_prefix(fixed_bytes(taken.form));
      return true;
  }
  return false;
}

}  // namespace

std::string Step::encoded() const {
  std::string out = varint(uint64_t{kind} << form_bits | static_cast<uint8_t>(form));
  if (form == Form::varint) return out + varint(number);
  if (form == Form::bytes) return out + varint(bytes.size()).append(bytes);
  return out.append(reinterpret_cast<const char*>(&number), fixed_bytes(form));
}

Script::Script(std::string_view input) {
  while (is_whole_ && !input.empty()) {
    Step next;
    is_whole_ = take_step(input, next);
    if (is_whole_) steps_.push_back(next);
  }
}

std::optional<uint64_t> Script::number(uint32_t kind) const {
  std::optional<uint64_t> found;
  for (const Step& each : steps_) {
    if (each.kind == kind) found = each.number;
  }
  return found;
}

std::string_view Script::bytes(uint32_t kind) const {
  const auto found = all(kind);
  return found.empty() ? std::string_view() : found.back();
}

std::vector<std::string_view> Script::all(uint32_t kind) const {
  std::vector<std::string_view> found;
  for (const Step& each : steps_) {
    if (each.kind == kind) found.push_back(each.bytes);
  }
  return found;
}

std::string step(uint32_t kind, uint64_t number) {
  return Step{.kind = kind, .number = number}.encoded();
}

std::string step(uint32_t kind, std::string_view bytes) {
  return Step{.kind = kind, .form = Step::Form::bytes, .bytes = bytes}.encoded();
}

}  // namespace forkd::fuzz
