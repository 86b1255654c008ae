#include "tools/forkctl/output/transfer_progress.h"

#include <unistd.h>

#include <cstdio>
#include <utility>

#include "base/text.h"
#include "tools/forkctl/output/terminal.h"

namespace forkd::forkctl {

TransferProgress::TransferProgress(std::string verb, const std::vector<transfer::Descriptor>& blobs, bool quiet)
    : verb_(std::move(verb)), quiet_(quiet), on_terminal_(::isatty(STDERR_FILENO) != 0) {
  for (const transfer::Descriptor& blob : blobs) total_bytes_ += blob.bytes;
}

void TransferProgress::erase_line() {
  if (std::exchange(line_shown_, false)) std::fputs("\r\033[K", stderr);
}

void TransferProgress::reached(const transfer::Descriptor& blob, uint64_t offset) {
  using namespace std::chrono_literals;
  const auto now = std::chrono::steady_clock::now();
  if (quiet_ || now - last_shown_ < (on_terminal_ ? 100ms : 2000ms)) return;
  last_shown_ = now;
  const uint64_t done = finished_bytes_ + offset;
  const std::string line = cat(label_of(blob), ": ", 100 * done / total_bytes_, "% of all, ", format_size(done), " of ",
                               format_size(total_bytes_));
  erase_line();
  std::fputs((on_terminal_ ? line : line + "\n").c_str(), stderr);
  line_shown_ = on_terminal_;
}

void TransferProgress::finished(const transfer::Descriptor& blob) {
  finished_bytes_ += blob.bytes;
  erase_line();
  if (!quiet_) print_note(cat(label_of(blob), ": ", verb_, " ", format_size(blob.bytes)));
}

}  // namespace forkd::forkctl
