#include "pool/core_guard.h"

#include <sys/prctl.h>

#include <algorithm>
#include <array>
#include <filesystem>

#include "base/file.h"

namespace forkd::pool {
namespace {

constexpr const char* smt_file = "/sys/devices/system/cpu/smt/active";
constexpr const char* flaws_folder = "/sys/devices/system/cpu/vulnerabilities";

// It also fails while SMT is off.
bool has_core_scheduling() {
  uint64_t cookie = 0;
  return ::prctl(PR_SCHED_CORE, PR_SCHED_CORE_GET, 0, PR_SCHED_CORE_SCOPE_THREAD, &cookie) == 0;
}

std::vector<std::string> read_sibling_flaws() {
  std::vector<std::string> flaws;
  std::error_code no_reports;
  for (const auto& entry : std::filesystem::directory_iterator(flaws_folder, no_reports)) {
    const std::string name = entry.path().filename();
    if (leaks_between_siblings(name, read_file(entry.path()))) flaws.push_back(name);
  }
  std::ranges::sort(flaws);
  return flaws;
}

std::string describe_exposure(const CoreFacts& facts) {
  std::string names;
  for (const std::string& flaw : facts.sibling_flaws) names += cat(names.empty() ? "" : ", ", flaw);
  return cat("this CPU leaks data between the threads of a core (", names,
             ") and the kernel has no core scheduling, so only one sharing group can run sandboxes at a time; turn SMT "
             "off in /sys/devices/system/cpu/smt/control, or accept the risk with jail.share_cores = true");
}

}  // namespace

// The wordings are in the kernel's Documentation/admin-guide/hw-vuln.
bool leaks_between_siblings(std::string_view flaw, std::string_view report) {
  const auto says = [text = lower_case(std::string(report))](const char* words) {
    return text.find(words) != std::string::npos;
  };
  // The second is what a kernel in a VM says of an affected CPU.
  if (says("smt vulnerable") || says("smt host state unknown")) return true;
  // These may say nothing of SMT when they are not mitigated at all.
  constexpr std::array cross_thread{"gather_data_sampling", "l1tf", "mds", "mmio_stale_data", "tsx_async_abort"};
  return std::ranges::count(cross_thread, flaw) > 0 && says("vulnerable") && !says("smt mitigated");
}

CoreRule choose_core_rule(const CoreFacts& facts, bool operator_allows_sharing) {
  if (!facts.smt_active) return CoreRule::no_siblings;
  if (operator_allows_sharing) return CoreRule::shared;
  if (facts.core_scheduling) return CoreRule::own_cores;
  return facts.sibling_flaws.empty() ? CoreRule::shared : CoreRule::one_group_at_a_time;
}

CoreGuard::CoreGuard(bool operator_allows_sharing)
    : sharing_allowed_(operator_allows_sharing), facts_{.core_scheduling = has_core_scheduling()} {
  look_again();
}

void CoreGuard::look_again() {
  const bool active = std::filesystem::exists(smt_file) && read_file(smt_file).starts_with('1');
  const std::scoped_lock lock(mutex_);
  if (active && !facts_.smt_active) facts_.sibling_flaws = read_sibling_flaws();
  facts_.smt_active = active;
}

std::string CoreGuard::problem() const {
  const std::scoped_lock lock(mutex_);
  if (rule() == CoreRule::one_group_at_a_time) return describe_exposure(facts_);
  if (rule() != CoreRule::shared) return "";
  return cat("VMs can run on the threads of one core, since ",
             sharing_allowed_ ? "jail.share_cores is set"
                              : "the kernel has no core scheduling; it reports no flaw that leaks data between them");
}

std::optional<Refusal> CoreGuard::refusal_for(const std::string& group) const {
  const std::scoped_lock lock(mutex_);
  return check(group);
}

std::optional<Refusal> CoreGuard::start_running(const std::string& group, uint32_t count) {
  const std::scoped_lock lock(mutex_);
  std::optional<Refusal> refusal = check(group);
  if (!refusal && count > 0) running_[group] += count;
  return refusal;
}

std::optional<Refusal> CoreGuard::check(const std::string& group) const {
  if (rule() != CoreRule::one_group_at_a_time || running_.size() == running_.count(group)) return std::nullopt;
  return Refusal("cores", describe_exposure(facts_), std::chrono::seconds(1));
}

void CoreGuard::count_running(const std::string& group, int64_t change) {
  const std::scoped_lock lock(mutex_);
  if ((running_[group] += change) == 0) running_.erase(group);
}

}  // namespace forkd::pool
