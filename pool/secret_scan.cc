#include "pool/secret_scan.h"

#include <utility>

#include "base/error.h"

namespace forkd::pool {

SecretScan::SecretScan(std::span<const std::string> secrets) {
  for (const std::string& secret : secrets) {
    uint32_t node = root;
    for (const char letter : secret) {
      const auto byte = static_cast<uint8_t>(letter);
      if (child_of(node, byte) == root) {
        const auto added = static_cast<uint32_t>(nodes_.size());
        const uint32_t sibling = std::exchange(nodes_[node].first_child, added);
        nodes_.push_back({.next_sibling = sibling, .byte = byte});
        if (node == root) root_children_[byte] = added;
      }
      node = child_of(node, byte);
    }
    nodes_[node].ends_secret = true;
  }
  link_fallbacks();
}

// Shortest texts first, since a fallback is shorter than its node and must be complete by then.
void SecretScan::link_fallbacks() {
  std::vector<uint32_t> queue{root};
  for (size_t next = 0; next < queue.size(); ++next) {
    const uint32_t parent = queue[next];
    for (uint32_t index = nodes_[parent].first_child; index != root; index = nodes_[index].next_sibling) {
      Node& child = nodes_[index];
      if (parent != root) child.fallback = step(nodes_[parent].fallback, child.byte);
      child.ends_secret = child.ends_secret || nodes_[child.fallback].ends_secret;
      queue.push_back(index);
    }
  }
}

uint32_t SecretScan::child_of(uint32_t node, uint8_t byte) const {
  if (node == root) return root_children_[byte];
  uint32_t child = nodes_[node].first_child;
  while (child != root && nodes_[child].byte != byte) child = nodes_[child].next_sibling;
  return child;
}

uint32_t SecretScan::step(uint32_t node, uint8_t byte) const {
  for (;; node = nodes_[node].fallback) {
    const uint32_t child = child_of(node, byte);
    if (child != root || node == root) return child;
  }
}

void SecretScan::add(std::string_view piece) {
  if (nodes_.size() == 1) return;
  for (const char letter : piece) {
    current_ = step(current_, static_cast<uint8_t>(letter));
    if (!nodes_[current_].ends_secret) continue;
    fail(ErrorCode::conflict, "a secret has been written to the disk, where removing its file does not erase it; ",
         "keep what holds a secret, or a line of one, in /run or /dev/shm");
  }
}

}  // namespace forkd::pool
