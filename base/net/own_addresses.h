#pragma once

#include <vector>

#include "base/fd.h"
#include "base/locked.h"
#include "base/net/address.h"

namespace forkd::network {

// The addresses of this machine's interfaces. A guest can have them asked for as often as it likes, so they are listed
// again only when the kernel has announced a change.
class OwnAddresses {
 public:
  OwnAddresses();

  // While they cannot be listed, as when descriptors have run out, every address counts as one of them.
  bool contains(const Address& address);

 private:
  Fd announcements_;
  bool stale_ = true;
  std::vector<Address> addresses_;
};

// The process's one list. The first call takes a descriptor for good.
Locked<OwnAddresses>& own_addresses();

}  // namespace forkd::network
