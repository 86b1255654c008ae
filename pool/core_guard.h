#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "proto/errors.h"

// Keeps guests of different sharing groups off the sibling threads of one core.
namespace forkd::pool {

struct CoreFacts {
  bool smt_active = false;
  std::vector<std::string> sibling_flaws;  // By their names in /sys/devices/system/cpu/vulnerabilities.
  bool core_scheduling = false;
};

enum class CoreRule : uint8_t {
  no_siblings,
  own_cores,  // The kernel runs no other process beside a VMM.
  one_group_at_a_time,
  shared,
};

// Whether the kernel's report on a flaw says that a thread can read its sibling's data.
bool leaks_between_siblings(std::string_view flaw, std::string_view report);
CoreRule choose_core_rule(const CoreFacts& facts, bool operator_allows_sharing);

// Any thread may use it.
class CoreGuard {
 public:
  explicit CoreGuard(bool operator_allows_sharing);

  // Whether each VMM is to ask the kernel for cores of its own. It does not change.
  bool uses_core_scheduling() const { return facts_.core_scheduling && !sharing_allowed_; }
  // Empty if no two VMs can share a core.
  std::string problem() const;
  // SMT can be turned off and on while the daemon runs.
  void look_again();

  // Why the group cannot run a VM now, if it cannot.
  std::optional<Refusal> refusal_for(const std::string& group) const;
  // The same, and if it can, counts so many as running in the same step.
  std::optional<Refusal> start_running(const std::string& group, uint32_t count);
  void count_running(const std::string& group, int64_t change);

 private:
  // These two need the lock.
  std::optional<Refusal> check(const std::string& group) const;
  CoreRule rule() const { return choose_core_rule(facts_, sharing_allowed_); }

  bool sharing_allowed_;
  mutable std::mutex mutex_;
  CoreFacts facts_;
  std::map<std::string, int64_t> running_;  // Has only the groups that run a VM.
};

}  // namespace forkd::pool
