#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

// Every target's input is a script: a list of steps in Protobuf's wire format, without a schema. One mutator can then
// change a script, or a real message inside it, and keep the lengths around the change right.
namespace forkd::fuzz {

struct Step {
  enum class Form : uint8_t { varint = 0, fixed64 = 1, bytes = 2, fixed32 = 5 };

  uint32_t kind = 0;
  Form form = Form::varint;
  uint64_t number = 0;
  std::string_view bytes;

  std::string encoded() const;
};

// Borrows its input, and ends where that is malformed.
class Script {
 public:
  explicit Script(std::string_view input);

  const std::vector<Step>& steps() const { return steps_; }
  bool is_whole() const { return is_whole_; }

  // These take the last step of that kind.
  std::optional<uint64_t> number(uint32_t kind) const;
  std::string_view bytes(uint32_t kind) const;
  std::vector<std::string_view> all(uint32_t kind) const;

 private:
  std::vector<Step> steps_;
  bool is_whole_ = true;
};

// For writing seeds.
std::string step(uint32_t kind, uint64_t number = 0);
std::string step(uint32_t kind, std::string_view bytes);

}  // namespace forkd::fuzz
