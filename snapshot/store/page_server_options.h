#pragma once

#include <cstdint>

#include "base/units.h"

// What an operator sets in the page server, and sees of it.
namespace forkd::snapshot {

enum class Prefetch : uint8_t {
  eager,        // Everything at once. Start no VM before MemoryImage::when_complete() has called back.
  working_set,  // The working set, and then the rest in the background.
  on_demand,    // Only what is faulted on, and its read-ahead.
};

struct PageServerOptions {
  // Beyond this, caches that no image uses are dropped, least recently used first.
  uint64_t cache_budget_bytes = 4 * gib;
  bool use_io_uring = true;
  Prefetch prefetch = Prefetch::working_set;
};

struct PageServerStatistics {
  uint64_t caches = 0;
  uint64_t cache_bytes = 0;
  uint64_t unused_cache_bytes = 0;    // The part that no image uses.
  uint64_t unfilled_cache_bytes = 0;  // What the caches in use lack of being complete.
  uint64_t faults = 0;
  uint64_t reads = 0;  // One read fetches one or more neighbouring chunks.
  uint64_t chunks_read = 0;
  uint64_t bytes_read = 0;
};

}  // namespace forkd::snapshot
