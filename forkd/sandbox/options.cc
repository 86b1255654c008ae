#include "forkd/sandbox/options.h"

#include "forkd/relay/command_relay.h"
#include "forkd/sandbox/workspace.h"

namespace forkd::daemon {
namespace {

// A snapshot may come from anyone. It never gets an administrator's reach, even if one forks it.
void check_default_allowlist(const proto::SandboxDefaults& defaults, const network::Settings& settings) {
  const std::optional<network::Rules> limit = settings.limit_for(false);
  for (const std::string& rule : defaults.allow()) {
    if (!limit || covers(*limit, network::Rule::parse(rule))) continue;
    fail(ErrorCode::permission_denied, "`limit` under [network] lets no snapshot allow itself ", printable(rule));
  }
}

}  // namespace

void check_options(const proto::SandboxOptions& options, const pool::Cgroups& cgroups) {
  constexpr size_t max_option_bytes = 32 * kib;
  constexpr std::chrono::milliseconds longest_ttl = std::chrono::years(10);
  constexpr uint32_t least_cpu_millis = 10;
  if (options.ByteSizeLong() > max_option_bytes) {
    fail(ErrorCode::invalid_argument, "a sandbox's labels and environment must fit in ", format_size(max_option_bytes));
  }
  if (options.labels().contains("")) fail(ErrorCode::invalid_argument, "a label needs a key");
  if (constexpr int most_rules = 256; options.allow_size() > most_rules) {
    fail(ErrorCode::invalid_argument, "an allowlist has at most ", most_rules, " rules");
  }
  check_environment(options.env());
  if (std::cmp_greater(options.ttl_ms(), longest_ttl.count()))
    fail(ErrorCode::invalid_argument, "a TTL is at most 10 years");
  checked_wait(options.wait_ms());
  check_workspace(options);
  if (!proto::OnTimeout_IsValid(options.on_timeout()))
    fail(ErrorCode::unsupported, "this daemon knows no such `on_timeout`");
  if (options.cpu_millis() == 0) return;
  if (options.cpu_millis() < least_cpu_millis) fail(ErrorCode::invalid_argument, "a CPU limit is at least 0.01");
  if (!cgroups.problem().empty())
    fail(ErrorCode::unsupported, "this host cannot limit a sandbox's CPU: ", cgroups.problem());
}

void describe_options(const proto::SandboxOptions& options, proto::Sandbox& description) {
  description.set_on_timeout(options.on_timeout());
  description.set_public_ports(options.public_ports());
  description.set_resume_on_use(options.resume_on_use());
  *description.mutable_allow() = options.allow();
  *description.mutable_volumes() = options.volumes();
  *description.mutable_writable() = options.writable();
  *description.mutable_hide() = options.hide();
  description.set_disk_quota_bytes(options.disk_quota_bytes());
}

void apply_sandbox_defaults(const proto::SnapshotDescription& snapshot, const network::Settings& network,
                            const pool::Cgroups& cgroups, proto::SandboxOptions& options) {
  if (!snapshot.has_sandbox_defaults() || options.no_defaults()) return;
  const proto::SandboxDefaults& defaults = snapshot.sandbox_defaults();
  if (!options.has_ttl_ms()) {
    options.set_ttl_ms(defaults.ttl_ms());
    if (defaults.pause_on_timeout()) options.set_on_timeout(proto::ON_TIMEOUT_PAUSE);
  }
  if (!options.has_cpu_millis()) options.set_cpu_millis(defaults.cpu_millis());
  if (!options.has_disk_quota_bytes()) options.set_disk_quota_bytes(defaults.disk_quota_bytes());
  if (options.writable().empty()) *options.mutable_writable() = defaults.writable();
  options.mutable_hide()->MergeFrom(defaults.hide());
  try {
    if (options.allow().empty()) {
      check_default_allowlist(defaults, network);
      *options.mutable_allow() = defaults.allow();
    }
    check_options(options, cgroups);
  } catch (const Error& error) {
    fail(error.code(), "the snapshot's defaults are refused: ", error.what(),
         "; pass --no-defaults to go without them");
  }
}

void apply_update(const proto::UpdateRequest& request, proto::SandboxOptions& options) {
  for (const auto& [key, value] : request.labels()) (*options.mutable_labels())[key] = value;
  if (request.has_ttl_ms()) options.set_ttl_ms(request.ttl_ms());
  if (request.has_on_timeout()) options.set_on_timeout(request.on_timeout());
  if (request.has_cpu_millis()) options.set_cpu_millis(request.cpu_millis());
  if (request.has_allow()) *options.mutable_allow() = request.allow().rules();
}

void apply_branch_options(const proto::SandboxOptions& requested, proto::SandboxOptions& parents) {
  const uint64_t quota_bytes = parents.disk_quota_bytes();
  parents.clear_remove_on_disconnect();
  parents.MergeFrom(requested);
  // The guest keeps its parent's quota unless it is given another.
  if (parents.disk_quota_bytes() == 0) parents.set_disk_quota_bytes(quota_bytes);
}

}  // namespace forkd::daemon
