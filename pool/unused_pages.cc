#include "pool/unused_pages.h"

#include "pool/launcher.h"
#include "proto/guest_layout.h"

namespace forkd::pool {

Task<std::vector<bool>> list_unused_pages(Vm& vm, uint64_t memory_bytes) {
  constexpr uint64_t pages_per_request = 512 * mib / page_bytes;
  constexpr uint64_t hole_start = layout::hole_start / page_bytes, hole_end = layout::hole_end / page_bytes;
  static_assert(hole_start % pages_per_request == 0);
  std::vector<bool> unused(memory_bytes / page_bytes);
  for (uint64_t first = 0; first < unused.size(); first += pages_per_request) {
    const uint64_t count = std::min(pages_per_request, unused.size() - first);
    proto::HostMessage request;
    request.mutable_list_unused_pages()->set_first_frame(first < hole_start ? first : first - hole_start + hole_end);
    request.mutable_list_unused_pages()->set_count(count);
    const auto asked = vm.agent().ask(std::move(request));
    const proto::GuestMessage answer = co_await asked.get(agent_answer_limit);
    const std::string& bits = answer.unused_pages();
    for (uint64_t page = 0; page < std::min(count, bits.size() * 8); ++page) {
      unused[first + page] = (static_cast<uint8_t>(bits[page / 8]) >> page % 8 & 1) != 0;
    }
  }
  co_return unused;
}

void keep_written_pages(std::vector<bool>& unused, const ProcessMemory& earlier, const ProcessMemory& snapshot) {
  const uint64_t memory_bytes = unused.size() * page_bytes;
  const std::vector<PageUse> then = earlier.page_uses(memory_bytes), now = snapshot.page_uses(memory_bytes);
  const auto same_bytes = [&](size_t page) {
    std::array<std::byte, page_bytes> before{}, after{};
    earlier.read(page, before);
    snapshot.read(page, after);
    return before == after;
  };
  for (size_t page = 0; page < unused.size(); ++page) {
    if (!unused[page] || now[page] == PageUse::untouched || now[page] == PageUse::mapped) continue;
    // A write leaves the earlier holder alone with its copy, unless that is the host kernel's page of zeros.
    unused[page] = then[page] == PageUse::shared && same_bytes(page);
  }
}

}  // namespace forkd::pool
