#include "tools/forkctl/commands/top.h"

#include <unistd.h>

#include <algorithm>
#include <thread>

#include "base/units.h"
#include "tools/forkctl/output/terminal.h"

namespace forkd::forkctl {
namespace {

std::string summary_of(const proto::Status& status, const std::vector<proto::Pool>& pools) {
  std::string text =
      cat("sandboxes: ", status.sandboxes(), "   queued: ", status.queued(), "   parked: ", status.parked(),
          "   shells: ", status.shells(), "\nmemory: ", format_size(status.private_memory_bytes()), " private, ",
          format_size(status.cache_bytes()), " shared, ", format_size(status.headroom_bytes()),
          " headroom   disk: ", format_size(status.available_disk_bytes()), " free\n");
  for (const proto::Pool& pool : pools) {
    text += cat(pool.automatic() ? "automatic pool " : "pool ", pool.snapshot(), ": ", pool.parked(), " of ",
                pool.target(), " parked\n");
  }
  return without_controls(text) + "\n";
}

}  // namespace

void run_top(client::Client& client, bool once, Format format) {
  constexpr auto interval = std::chrono::seconds(2);
  constexpr std::string_view clear_screen = "\033[H\033[J";
  const bool redraws = !once && format == Format::text && ::isatty(STDOUT_FILENO) != 0;
  // Sorts by the CPU time since the last drawing. The first drawing counts from each sandbox's start.
  std::map<std::string, uint64_t> earlier_cpu_ms;
  for (;;) {
    const std::string summary = summary_of(client.status(), client.list_pools());
    std::vector<proto::Sandbox> sandboxes = client.list_sandboxes();
    std::ranges::stable_sort(sandboxes, std::greater(), [&](const proto::Sandbox& sandbox) {
      const uint64_t earlier = std::min(earlier_cpu_ms[sandbox.id()], sandbox.cpu_ms());
      return std::pair(sandbox.cpu_ms() - earlier, sandbox.private_memory_bytes());
    });
    earlier_cpu_ms.clear();
    for (const proto::Sandbox& sandbox : sandboxes) earlier_cpu_ms[sandbox.id()] = sandbox.cpu_ms();

    if (redraws) {
      const size_t rows = terminal_size().rows(), taken = std::ranges::count(summary, '\n') + 2;
      sandboxes.resize(std::min(sandboxes.size(), rows - std::min(rows, taken)));
      print(clear_screen);
    }
    if (format == Format::text) print(summary);
    report_usage(sandboxes, format);
    if (!redraws) return;
    std::this_thread::sleep_for(interval);
  }
}

}  // namespace forkd::forkctl
