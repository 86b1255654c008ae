#pragma once

#include <string>

namespace forkd::emulated {

struct KvmVerdict {
  bool runs_linux = false;
  std::string reason;  // One line. If the answer is no, it says how to mend that.
};

// Tries /dev/kvm with a few instructions that Linux cannot do without. Takes under a second, and does not throw.
KvmVerdict check_kvm();

}  // namespace forkd::emulated
