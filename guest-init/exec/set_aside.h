#pragma once

#include <optional>
#include <vector>

#include "base/mapping.h"
#include "guest-init/exec/output_tail.h"

namespace forkd::guest {

// The words and output of a command that has ended, on pages of their own. The sandbox that is committed still owes
// them to its client, but its snapshot leaves these pages out, so that a clone finds them zero.
class SetAside {
 public:
  SetAside(const proto::DetachedCommand& summary, const std::optional<OutputTail>& tail);

  std::span<std::byte> pages() const { return pages_.bytes(); }
  bool intact() const { return pages().front() != std::byte{0}; }
  proto::DetachedCommand summary() const;
  OutputTail tail() const;

 private:
  // The pages hold one byte that is not zero, the summary, and the pieces of output.
  size_t summary_bytes_;
  std::vector<std::pair<proto::Data::Channel, size_t>> pieces_;
  Mapping pages_;
};

}  // namespace forkd::guest
