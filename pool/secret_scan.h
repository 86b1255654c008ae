#pragma once

#include <array>
#include <climits>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace forkd::pool {

// Searches a run of pieces for secrets, also across the pieces' ends. It is an Aho-Corasick automaton, so its time does
// not grow with the number of secrets, and a key can have each of its lines searched for.
class SecretScan {
 public:
  // None of them may be empty.
  explicit SecretScan(std::span<const std::string> secrets);

  // Throws ErrorCode::conflict once a secret has passed.
  void add(std::string_view piece);

 private:
  static constexpr uint32_t root = 0;

  // Stands for the start of one or more secrets. The root is nobody's child, so in a link it means none.
  struct Node {
    uint32_t first_child = root;
    uint32_t next_sibling = root;
    uint32_t fallback = root;  // The longest proper end of this text that also starts a secret.
    uint8_t byte = 0;
    bool ends_secret = false;
  };

  uint32_t child_of(uint32_t node, uint8_t byte) const;
  uint32_t step(uint32_t node, uint8_t byte) const;
  void link_fallbacks();

  std::vector<Node> nodes_{1};
  // Nearly every byte of a disk is looked up at the root, which therefore has a table.
  std::array<uint32_t, UCHAR_MAX + 1> root_children_{};
  uint32_t current_ = root;
};

}  // namespace forkd::pool
