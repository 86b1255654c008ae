#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <string_view>

namespace forkd {

// The steps from a request to its reply. A VMM reports its own by these numbers, so new ones go at the end.
enum class StartStep : uint8_t {
  admitted,
  shell_built,
  vmm_told,
  agent_told,
  journalled,
  answer_read,
  vmm_woken,
  plan_read,
  memory_mapped,
  disk_attached,
  vcpus_loaded,
  clocks_started,
  devices_loaded,
  guest_entered,
  guest_answered,
  enrolled,
  pages_mapped,
};

struct StartStepInfo {
  std::string_view name;
  bool in_vmm;
};
constexpr std::array<StartStepInfo, 17> start_steps{{
    {"admitted", false},
    {"shell_built", false},
    {"vmm_told", false},
    {"agent_told", false},
    {"journalled", false},
    {"answer_read", false},
    {"vmm_woken", true},
    {"plan_read", true},
    {"memory_mapped", true},
    {"disk_attached", true},
    {"vcpus_loaded", true},
    {"clocks_started", true},
    {"devices_loaded", true},
    {"guest_entered", true},
    {"guest_answered", true},
    {"enrolled", false},
    {"pages_mapped", true},
}};

// When each step ended, on the monotonic clock, which the daemon and its VMMs share. Zero for a step not taken.
class StartTimes {
 public:
  using Clock = std::chrono::steady_clock;

  void mark(StartStep step, Clock::time_point time = Clock::now()) { times_.at(static_cast<size_t>(step)) = time; }
  bool has(StartStep step) const { return times_.at(static_cast<size_t>(step)) != Clock::time_point(); }
  const std::array<Clock::time_point, start_steps.size()>& all() const { return times_; }

 private:
  std::array<Clock::time_point, start_steps.size()> times_{};
};

}  // namespace forkd
