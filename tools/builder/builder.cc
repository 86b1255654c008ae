#include "tools/builder/builder.h"

#include <algorithm>

#include "base/units.h"
#include "tools/builder/layers.h"
#include "tools/builder/secrets.h"
#include "tools/builder/startup.h"
#include "tools/builder/variables.h"

namespace forkd::builder {
namespace {

using client::Client;

constexpr Size linux_size{.memory_bytes = 512 * mib, .disk_bytes = 4 * gib};
constexpr Size probe_size{.memory_bytes = 256 * mib, .disk_bytes = 16 * mib};

// Only the daemon knows what a name may be. Looking it up finds a bad one before the work is done.
void check_name(Client& client, const std::string& name) {
  try {
    client.inspect_snapshot(name);
  } catch (const Error& error) {
    if (error.code() == ErrorCode::invalid_argument || error.code() == ErrorCode::unavailable) throw;
  }
}

void check_secrets(const Recipe& recipe, const Secrets& secrets) {
  for (const auto& [name, value] : secrets) {
    const auto uses_it = [&secret = name](const Step& step) { return std::ranges::count(step.secrets, secret) != 0; };
    if (std::ranges::none_of(recipe.steps, uses_it)) {
      fail(ErrorCode::invalid_argument, "no step takes the secret ", name, "; give one `secrets = [\"", name, "\"]`");
    }
    for (const std::string& part : searchable_parts({{name, value}})) {
      if (recipe.text.find(part) == std::string::npos) continue;
      fail(ErrorCode::invalid_argument, "the value of the secret ", name,
           ", or a line of it, is in the recipe, which the snapshot records");
    }
  }
}

// Writes the default user and folder into a command, so that it runs the same in a child that has other defaults.
proto::Command with_defaults(proto::Command command, const proto::CommandDefaults& defaults) {
  if (command.user().empty()) command.set_user(defaults.user().empty() ? "0" : defaults.user());
  if (command.workdir().empty()) command.set_workdir(defaults.workdir().empty() ? "/" : defaults.workdir());
  *command.mutable_env() = expand_variables(command.env(), defaults.env());
  return command;
}

// Puts a recipe on top of what `request` has from the source or the parent.
void add_recipe(const Recipe& recipe, proto::BootRequest& request) {
  proto::CommandDefaults added = recipe.defaults;
  *added.mutable_env() = expand_variables(added.env(), request.defaults().env());
  request.mutable_defaults()->MergeFrom(added);
  const proto::CommandDefaults& defaults = request.defaults();

  request.mutable_build()->set_recipe(recipe.text);
  proto::Startup& startup = *request.mutable_build()->mutable_startup();
  for (const proto::Service& service : recipe.startup.services()) {
    auto& services = *startup.mutable_services();
    const auto inherited =
        std::find_if(services.begin(), services.end(), [&](const auto& each) { return each.name() == service.name(); });
    proto::Service& place = inherited == services.end() ? *services.Add() : *inherited;
    place.set_name(service.name());
    *place.mutable_command() = with_defaults(service.command(), defaults);
  }
  for (const proto::Command& ready : recipe.startup.ready()) *startup.add_ready() = with_defaults(ready, defaults);
  for (const proto::Command& command : recipe.startup.checks())
    *startup.add_checks() = with_defaults(command, defaults);
  if (recipe.startup.has_warm_up()) *startup.mutable_warm_up() = with_defaults(recipe.startup.warm_up(), defaults);
  if (recipe.after_fork) *request.mutable_after_fork() = with_defaults(*recipe.after_fork, defaults);
  if (recipe.sandbox_defaults) *request.mutable_sandbox_defaults() = *recipe.sandbox_defaults;
}

Size size_of(const proto::Snapshot& snapshot) {
  return {snapshot.vcpus(), snapshot.memory_bytes(), snapshot.disk_bytes()};
}

// The snapshot that a build goes on from. Whether this host can run its memory does not matter.
proto::Snapshot find_parent(Client& client, const std::string& name) {
  proto::Snapshot parent = client.inspect_snapshot(name);
  if (parent.disk_bytes() == 0) fail(ErrorCode::damaged, "cannot build on ", name, ": ", parent.problem());
  return parent;
}

// A kernel, and a request that boots it on the finished disk.
struct Plan {
  Kernel kernel;
  proto::BootRequest request;
};

Plan plan_from_source(Client& client, const Recipe& recipe, const Size& size, const Options& options) {
  Plan plan{Kernel::for_linux(options), boot_request(size, options)};
  const proto::Snapshot disk =
      Layers(client, plan.kernel, plan.request, options).from_source(recipe.source, recipe.steps);
  plan.request = on_disk_of(disk, plan.request);
  return plan;
}

Plan plan_from_parent(Client& client, const proto::Snapshot& parent, const std::vector<Step>& steps, const Size& size,
                      const Options& options) {
  Plan plan{parent.source() == probe_source ? Kernel::for_probe(options) : Kernel::for_linux(options),
            boot_request(size, options)};
  proto::BootRequest& request = plan.request;
  if (request.disk_bytes() != parent.disk_bytes()) {
    fail(ErrorCode::invalid_argument, "the disk of snapshot ", parent.id(), " has ", format_size(parent.disk_bytes()),
         ", and what is built on it cannot have another size");
  }
  if (request.kernel_arguments().empty()) request.set_kernel_arguments(parent.build().kernel_arguments());
  request = on_disk_of(Layers(client, plan.kernel, request, options).from_parent(parent, steps), request);
  *request.mutable_build() = parent.build();
  if (parent.has_after_fork()) *request.mutable_after_fork() = parent.after_fork();
  if (parent.has_sandbox_defaults()) *request.mutable_sandbox_defaults() = parent.sandbox_defaults();
  return plan;
}

// The golden memory comes from a boot of its own, so nothing that a step had in memory is in it.
proto::Snapshot bake(Client& client, Plan plan, const std::string& new_workdir, const std::string& name,
                     const Options& options) {
  if (options.no_defaults) plan.request.clear_sandbox_defaults();
  const proto::Startup& startup = plan.request.build().startup();
  options.progress("Booting the finished disk");
  std::string draft;
  {
    const BuildSandbox sandbox(client, boot(client, plan.request, plan.kernel, -1, options), options);
    if (!new_workdir.empty()) sandbox.ensure_folder(new_workdir);
    draft = start_and_commit(sandbox, startup, "", options).id();
  }
  check_in_two_forks(client, draft, startup, options);
  return client.tag_snapshot(draft, name);
}

}  // namespace

proto::Sandbox boot_probe(Client& client, const Options& options) {
  proto::BootRequest request = boot_request(probe_size, options);
  request.set_source(std::string(probe_source));
  const Kernel kernel = Kernel::for_probe(options);
  options.progress("Booting the probe guest");
  return boot(client, request, kernel, -1, options);
}

proto::Sandbox boot_linux(Client& client, const std::string& source, const Options& options) {
  proto::BootRequest request = boot_request(linux_size, options);
  const Kernel kernel = Kernel::for_linux(options);
  const Fd disk = make_disk(source_or_default(source, options), source.empty(), kernel, request, options);
  return boot(client, request, kernel, disk.get(), options);
}

proto::Snapshot build_probe(Client& client, const std::string& name, const Options& options) {
  check_name(client, name);
  return start_and_commit(BuildSandbox(client, boot_probe(client, options), options), {}, name, options);
}

proto::Snapshot build_linux(Client& client, const std::string& name, const std::string& source,
                            const Options& options) {
  check_name(client, name);
  const BuildSandbox sandbox(client, boot_linux(client, source, options), options);
  return start_and_commit(sandbox, {}, name, options);
}

proto::Snapshot build_recipe(Client& client, const std::string& name, const Recipe& recipe, const Options& options) {
  check_name(client, name);
  check_secrets(recipe, options.secrets);
  std::optional<proto::Snapshot> parent;
  if (!recipe.parent.empty()) parent = find_parent(client, recipe.parent);
  const Size usual = parent ? size_of(*parent) : linux_size;
  const Size size{recipe.vcpus.value_or(usual.vcpus), recipe.memory_bytes.value_or(usual.memory_bytes),
                  recipe.disk_bytes.value_or(usual.disk_bytes)};
  Plan plan = parent ? plan_from_parent(client, *parent, recipe.steps, size, options)
                     : plan_from_source(client, recipe, size, options);
  add_recipe(recipe, plan.request);
  return bake(client, std::move(plan), recipe.defaults.workdir(), name, options);
}

proto::Snapshot rebake(Client& client, const std::string& snapshot, const std::string& name, const Options& options) {
  check_name(client, name);
  const proto::Snapshot old = find_parent(client, snapshot);
  if (name == old.id()) fail(ErrorCode::invalid_argument, "a rebaked snapshot gets a new ID; give it a name as well");
  return bake(client, plan_from_parent(client, old, {}, size_of(old), options), "", name, options);
}

}  // namespace forkd::builder
