#pragma once

#include <cstdint>

// The state disk is a sparse image, and can hold no more than the file system around it has free. ext4 is told to
// hold back the rest, so that it reports the true room and refuses to go beyond it.
namespace forkd::emulated {

// The blocks of the state disk that the image has yet to get room for: the free ones, and those not written out.
uint64_t unbacked_bytes();

// Take the first figure before the second, so that a write in between counts twice and not never.
void limit_state_disk(uint64_t unbacked_bytes, uint64_t outer_free_bytes);

}  // namespace forkd::emulated
