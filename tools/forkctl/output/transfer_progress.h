#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <vector>

#include "snapshot/transfer/artifact.h"

namespace forkd::forkctl {

// Tells on standard error how blobs move: a line for each that is done, and in between how far all have got.
class TransferProgress {
 public:
  // `verb` is as in "sent".
  TransferProgress(std::string verb, const std::vector<transfer::Descriptor>& blobs, bool quiet);
  TransferProgress(const TransferProgress&) = delete;
  TransferProgress& operator=(const TransferProgress&) = delete;
  ~TransferProgress() { erase_line(); }

  void reached(const transfer::Descriptor& blob, uint64_t offset);
  void finished(const transfer::Descriptor& blob);
  uint64_t total_bytes() const { return total_bytes_; }

 private:
  void erase_line();

  std::string verb_;
  bool quiet_;
  bool on_terminal_;
  bool line_shown_ = false;
  uint64_t total_bytes_ = 0;
  uint64_t finished_bytes_ = 0;
  std::chrono::steady_clock::time_point last_shown_ = std::chrono::steady_clock::now();
};

}  // namespace forkd::forkctl
