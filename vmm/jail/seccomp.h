#pragma once

#include <linux/filter.h>

#include <vector>

namespace forkd::vmm {

// The system calls that a shell may make once it is built. Any other kills it.
class SeccompFilter {
 public:
  // Compiles the filter, which takes far longer than installing it.
  SeccompFilter();

  // Applies to every thread of the calling process.
  void install() const;

 private:
  std::vector<sock_filter> program_;
};

}  // namespace forkd::vmm
