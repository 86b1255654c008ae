#pragma once

#include <csignal>

// The statuses that forkctl gives itself. Any other is a command's.
namespace forkd::forkctl {

constexpr int exit_unhealthy = 1;
constexpr int exit_timed_out = 124;
constexpr int exit_failed = 125;
constexpr int exit_signal_base = 128;
constexpr int exit_output_closed = exit_signal_base + SIGPIPE;

}  // namespace forkd::forkctl
