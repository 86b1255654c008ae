#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace forkd::network {

// An IP address. IPv4 is held in its IPv6-mapped form, so that the two spellings are one address.
struct Address {
  static constexpr size_t v4_offset = 12;
  static std::optional<Address> parse(std::string_view text);

  bool is_v4() const;
  std::string text() const;
  bool operator==(const Address&) const = default;

  std::array<uint8_t, 16> bytes{};
};

struct AddressRange {
  // ADDRESS or ADDRESS/BITS. No bit may be set beyond the prefix.
  static std::optional<AddressRange> parse(std::string_view text);

  bool contains(const Address& address) const;
  bool contains(const AddressRange& other) const { return other.prefix_bits >= prefix_bits && contains(other.first); }

  Address first;
  unsigned prefix_bits = 128;
};

// Whether all of it is loopback, private, link-local or otherwise no part of the public internet.
bool is_private(const AddressRange& range);
inline bool is_private(const Address& address) {
  return is_private(AddressRange{address});
}

// In lower case and without a trailing dot. Empty unless it is a host name that no resolver takes for an address.
std::optional<std::string> canonical_name(std::string_view text);

// HOST:PORT, with brackets around an IPv6 address.
std::string endpoint_text(std::string_view host, uint16_t port);

}  // namespace forkd::network
