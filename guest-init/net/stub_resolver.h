#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>

namespace forkd::guest {

// Addresses are in host byte order. Stand-ins come from 198.18.0.0/15, which RFC 2544 keeps off the internet.
constexpr uint32_t stand_in_network = 0xc6120000;
constexpr uint32_t stand_in_mask = 0xfffe0000;
// The guest's own address in that network, and its name server.
constexpr uint32_t own_address = stand_in_network + 1;

// Answers each query for a name's IPv4 address with a stand-in, and remembers the name. It asks nobody.
class StubResolver {
 public:
  // Beyond this many, the name that was asked for longest ago is forgotten.
  static constexpr size_t max_names = 4096;

  // Takes and returns a DNS message. Empty if the query deserves no answer.
  std::string answer(std::string_view query);
  // What to ask the host for: a stand-in's name, or any other address as text. Empty for an unknown stand-in.
  std::optional<std::string> host_at(uint32_t address) const;

 private:
  struct Entry {
    uint32_t address = 0;
    uint64_t last_query = 0;
  };

  uint32_t stand_in_for(const std::string& name);

  std::map<std::string, Entry> entries_;
  std::map<uint32_t, std::string> names_;
  uint32_t last_address_ = own_address;
  uint64_t queries_ = 0;
};

}  // namespace forkd::guest
