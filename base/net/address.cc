#include "base/net/address.h"

#include <arpa/inet.h>

#include <algorithm>
#include <vector>

#include "base/error.h"
#include "base/net/own_addresses.h"
#include "base/number.h"
#include "base/text.h"

namespace forkd::network {
namespace {

constexpr unsigned address_bits = 128, v4_bits = 32;
constexpr std::array<uint8_t, Address::v4_offset> v4_prefix{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff};

Address masked(Address address, unsigned prefix_bits) {
  for (uint8_t& byte : address.bytes) {
    const unsigned kept = std::min(prefix_bits, 8U);
    byte &= 0xff00 >> kept;
    prefix_bits -= kept;
  }
  return address;
}

std::vector<AddressRange> private_ranges() {
  std::vector<AddressRange> ranges;
  for (const char* text :
       {"0.0.0.0/8", "10.0.0.0/8", "100.64.0.0/10", "127.0.0.0/8", "169.254.0.0/16", "172.16.0.0/12", "192.0.0.0/24",
        "192.168.0.0/16", "198.18.0.0/15", "224.0.0.0/3",
        // Azure's platform services.
        "168.63.129.16",
        // All of IPv6 but global unicast, and the parts of that which embed an IPv4 address: Teredo and 6to4.
        "::/3", "4000::/2", "8000::/1", "2001::/32", "2002::/16"}) {
    ranges.push_back(AddressRange::parse(text).value());
  }
  return ranges;
}

bool is_digit(char c) {
  return c >= '0' && c <= '9';
}

}  // namespace

std::optional<Address> Address::parse(std::string_view text) {
  if (text.find('\0') != std::string_view::npos) return std::nullopt;
  const std::string terminated(text);
  Address address;
  if (::inet_pton(AF_INET6, terminated.c_str(), address.bytes.data()) == 1) return address;
  std::ranges::copy(v4_prefix, address.bytes.begin());
  if (::inet_pton(AF_INET, terminated.c_str(), &address.bytes[v4_offset]) == 1) return address;
  return std::nullopt;
}

bool Address::is_v4() const {
  return std::equal(v4_prefix.begin(), v4_prefix.end(), bytes.begin());
}

std::string Address::text() const {
  std::array<char, INET6_ADDRSTRLEN> buffer{};
  ::inet_ntop(is_v4() ? AF_INET : AF_INET6, &bytes[is_v4() ? v4_offset : 0], buffer.data(), buffer.size());
  return buffer.data();
}

std::optional<AddressRange> AddressRange::parse(std::string_view text) {
  const size_t slash = text.find('/');
  const auto first = Address::parse(text.substr(0, slash));
  if (!first) return std::nullopt;
  if (slash == std::string_view::npos) return AddressRange{*first};
  const unsigned written_bits = text.find(':') == std::string_view::npos ? v4_bits : address_bits;
  const auto bits = parse_number<unsigned>(text.substr(slash + 1), 0, written_bits);
  if (!bits) return std::nullopt;
  const AddressRange range{*first, *bits + address_bits - written_bits};
  if (masked(range.first, range.prefix_bits) != range.first) return std::nullopt;
  return range;
}

bool AddressRange::contains(const Address& address) const {
  return address.is_v4() == first.is_v4() && masked(address, prefix_bits) == first;
}

bool is_private(const AddressRange& range) {
  static const std::vector<AddressRange> blocks = private_ranges();
  if (std::ranges::any_of(blocks, [&](const AddressRange& block) { return block.contains(range); })) return true;
  // A connection to the host's own address comes in over the loopback, past any firewall in front of the host.
  return range.prefix_bits == address_bits && own_addresses().lock()->contains(range.first);
}

std::optional<std::string> canonical_name(std::string_view text) {
  constexpr size_t max_name_bytes = 253, max_label_bytes = 63;
  if (text.ends_with('.')) text.remove_suffix(1);
  if (text.size() > max_name_bytes) return std::nullopt;
  std::string name = lower_case(std::string(text));
  const auto fits = [](char c) { return (c >= 'a' && c <= 'z') || is_digit(c) || c == '-' || c == '_'; };
  for (std::string_view rest = name;;) {
    const std::string_view label = rest.substr(0, rest.find('.'));
    if (label.empty() || label.size() > max_label_bytes || !std::ranges::all_of(label, fits)) return std::nullopt;
    if (label.size() == rest.size()) {
      // getaddrinfo reads 2130706433, 127.1 and 0x7f.1 as addresses.
      if (is_digit(label.front())) return std::nullopt;
      return name;
    }
    rest.remove_prefix(label.size() + 1);
  }
}

std::string endpoint_text(std::string_view host, uint16_t port) {
  return host.find(':') == std::string_view::npos ? cat(host, ":", port) : cat("[", host, "]:", port);
}

}  // namespace forkd::network
