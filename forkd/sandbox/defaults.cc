#include "forkd/sandbox.h"
#include "forkd/sandbox_defaults.h"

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

void apply_sandbox_defaults(const proto::SnapshotDescription& snapshot, const Host& host,
                            proto::SandboxOptions& options) {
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
      check_default_allowlist(defaults, host.settings.network);
      *options.mutable_allow() = defaults.allow();
    }
    check_options(options, host.cgroups);
  } catch (const Error& error) {
    fail(error.code(), "the snapshot's defaults are refused: ", error.what(),
         "; pass --no-defaults to go without them");
  }
}

}  // namespace forkd::daemon
