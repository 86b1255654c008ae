#include "guest-init/exec/set_aside.h"

#include <sys/mman.h>

#include <algorithm>

#include "base/error.h"
#include "base/fd.h"

namespace forkd::guest {

SetAside::SetAside(const proto::DetachedCommand& summary, const std::optional<OutputTail>& tail)
    : summary_bytes_(summary.ByteSizeLong()) {
  std::string all = "+" + summary.SerializeAsString();
  if (tail) {
    for (const OutputTail::Piece& piece : tail->pieces()) {
      pieces_.emplace_back(piece.channel, piece.bytes.size());
      all += piece.bytes;
    }
  }
  pages_ = Mapping(all.size(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS);
  std::ranges::copy(bytes_of(all), pages().begin());
}

proto::DetachedCommand SetAside::summary() const {
  proto::DetachedCommand summary;
  if (!summary.ParseFromArray(pages().subspan(1).data(), static_cast<int>(summary_bytes_))) summary.Clear();
  return summary;
}

OutputTail SetAside::tail() const {
  OutputTail tail;
  std::string_view rest = text_of(pages().subspan(1 + summary_bytes_));
  for (const auto& [channel, size] : pieces_) {
    tail.append(channel, rest.substr(0, size));
    rest.remove_prefix(size);
  }
  return tail;
}

}  // namespace forkd::guest
