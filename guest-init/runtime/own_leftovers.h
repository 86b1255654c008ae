#pragma once

// What the agent has handled stays in its memory unless it is wiped. own_heap.cc does that for the heap.
namespace forkd::guest {

// Zeroes the stack below the caller's frame, and the vector registers, through which all copied bytes pass.
void wipe_stack_and_registers();

}  // namespace forkd::guest
