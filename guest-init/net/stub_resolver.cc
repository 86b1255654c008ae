#include "guest-init/net/stub_resolver.h"

#include <algorithm>

#include "base/text.h"

namespace forkd::guest {
namespace {

// RFC 1035, section 4.1.
constexpr size_t header_bytes = 12, flags_offset = 2, question_count_offset = 4, type_and_class_bytes = 4;
constexpr size_t max_label_bytes = 63, max_name_bytes = 253;
constexpr uint16_t is_response = 0x8000, opcode_mask = 0x7800, recursion_desired = 0x100, recursion_available = 0x80;
constexpr uint16_t no_error = 0, format_error = 1, no_such_name = 3, not_implemented = 4;
constexpr uint16_t type_a = 1, class_internet = 1, pointer_to_question = 0xc000 | header_bytes;
constexpr uint16_t ttl_seconds = 60;

uint16_t word_at(std::string_view bytes, size_t offset) {
  return static_cast<uint8_t>(bytes[offset]) << 8 | static_cast<uint8_t>(bytes[offset + 1]);
}

std::string words(std::initializer_list<uint32_t> values) {
  std::string bytes;
  for (const uint32_t value : values) bytes += {static_cast<char>(value >> 8), static_cast<char>(value)};
  return bytes;
}

bool fits_host_name(char c) {
  return (c >= 'a' && c <= 'z') || (c >= '0' && c <= '9') || c == '-' || c == '_';
}

}  // namespace

std::string StubResolver::answer(std::string_view query) {
  if (query.size() < header_bytes) return {};
  const uint16_t flags = word_at(query, flags_offset);
  if ((flags & is_response) != 0) return {};
  const auto reply = [&](uint32_t code, std::string_view question = {}, std::string_view record = {}) {
    const uint32_t reply_flags = is_response | recursion_available | (flags & (opcode_mask | recursion_desired)) | code;
    return cat(words({word_at(query, 0), reply_flags, !question.empty(), !record.empty(), 0, 0}), question, record);
  };
  if ((flags & opcode_mask) != 0) return reply(not_implemented);
  if (word_at(query, question_count_offset) != 1) return reply(format_error);

  std::string name;
  bool is_host_name = true;
  size_t end = header_bytes;
  for (;;) {
    if (end >= query.size()) return reply(format_error);
    const size_t length = static_cast<uint8_t>(query[end++]);
    if (length == 0) break;
    if (length > max_label_bytes) return reply(format_error);
    const std::string label = lower_case(std::string(query.substr(end, length)));
    is_host_name = is_host_name && std::ranges::all_of(label, fits_host_name);
    name += cat(name.empty() ? "" : ".", label);
    end += length;
  }
  if (end + type_and_class_bytes > query.size() || name.size() > max_name_bytes) return reply(format_error);

  const std::string_view question = query.substr(header_bytes, end + type_and_class_bytes - header_bytes);
  if (!is_host_name || name.empty()) return reply(no_such_name, question);
  // The name exists, but has no record of that kind. A client that asks for IPv6 then makes do with IPv4.
  if (word_at(query, end) != type_a || word_at(query, end + 2) != class_internet) return reply(no_error, question);
  const uint32_t address = stand_in_for(name);
  return reply(
      no_error, question,
      words({pointer_to_question, type_a, class_internet, 0, ttl_seconds, sizeof address, address >> 16, address}));
}

uint32_t StubResolver::stand_in_for(const std::string& name) {
  Entry& entry = entries_[name];
  entry.last_query = ++queries_;
  if (entry.address != 0) return entry.address;

  // Addresses go round the whole network, so that one which a program has cached is slow to mean another name.
  do {
    last_address_ = stand_in_network | ((last_address_ + 1) & ~stand_in_mask);
  } while (last_address_ <= own_address || names_.contains(last_address_));
  entry.address = last_address_;
  names_[entry.address] = name;
  if (entries_.size() > max_names) {
    const auto oldest = std::ranges::min_element(entries_, {}, [](const auto& each) { return each.second.last_query; });
    names_.erase(oldest->second.address);
    entries_.erase(oldest);
  }
  return entry.address;
}

std::optional<std::string> StubResolver::host_at(uint32_t address) const {
  if ((address & stand_in_mask) != stand_in_network) {
    return cat(address >> 24, ".", (address >> 16) & 0xff, ".", (address >> 8) & 0xff, ".", address & 0xff);
  }
  const auto found = names_.find(address);
  if (found == names_.end()) return std::nullopt;
  return found->second;
}

}  // namespace forkd::guest
