#pragma once

#include <sys/types.h>

#include <chrono>
#include <csignal>
#include <cstdint>

// A kick makes a thread's KVM_RUN return.
//
// The signal is blocked everywhere but inside KVM_RUN, so it needs no handler, and one that comes early is not lost.
namespace forkd::vmm {

constexpr int kick_signal = SIGIO;

// Call before any thread starts.
void block_kicks();
// By the kernel's number. The C library has the zygote's for a shell's first thread.
void kick(pid_t thread);

enum class Kick : uint8_t { none, other, cpu_tick };
// Call before looking at whatever a kick may announce. It waits for one for at most `patience`.
Kick consume_kick(std::chrono::nanoseconds patience = {});

// Has the kernel kick the calling thread when the socket gets input, has room again or closes.
void kick_on_activity(int socket);
// Likewise once all threads together have run for `first`, and from then on for each `period`.
void kick_on_cpu_time(std::chrono::nanoseconds first, std::chrono::nanoseconds period);

}  // namespace forkd::vmm
