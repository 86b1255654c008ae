#pragma once

#include <vector>

#include "pool/process_memory.h"
#include "pool/vm.h"

// Finds the pages of a scrubbed guest that its snapshot can do without, and touches none of them.
//
// The guest's kernel runs while it lists its free pages, and may use one again before the snapshot is taken. But it
// then writes to that page. So a holder keeps the memory from before the list, and a page counts only if it is still
// the one that this holder has.
namespace forkd::pool {

// By page of the snapshot. A guest that lies harms only its own snapshot.
Task<std::vector<bool>> list_unused_pages(Vm& vm, uint64_t memory_bytes);

// Takes those off the list that the guest wrote between the fork of the `earlier` holder and that of the snapshot's.
void keep_written_pages(std::vector<bool>& unused, const ProcessMemory& earlier, const ProcessMemory& snapshot);

}  // namespace forkd::pool
