#pragma once

#include "bench/probe/wire.h"

// What the probe can be told to do. A page is 4 KiB, and page 0 lies at 2 MiB, just above the probe itself.
//
//   ping                              prints "pong"
//   identity                          prints the host name and a digest of the entropy from the latest renewal
//   pages                             prints how many pages there are
//   read FIRST COUNT [STRIDE]         reads one word of each page
//   write FIRST COUNT SEED [STRIDE]   fills pages with bytes that do not compress, or with zeros if SEED is 0
//   fill FIRST COUNT SEED [STRIDE]    fills them with a mix: a quarter like `write`, half like text, a quarter zeros
//   checksum FIRST COUNT [STRIDE]     prints a digest of every byte of the pages
//   crash                             ends in a triple fault
//   spin                              never answers again
namespace forkd::probe {

struct Guest {
  uint64_t pages = 0;
  uint64_t entropy_digest = 0;
  Writer hostname;
};

// Returns the exit status.
uint32_t run_command(const Guest& guest, std::span<const Bytes> argv, Writer& output);

uint64_t mix(uint64_t digest, uint64_t word);

}  // namespace forkd::probe
