#pragma once

#include <map>

#include "pool/shell_stock.h"
#include "proto/api.pb.h"

namespace forkd::pool {

using SnapshotPtr = std::shared_ptr<const snapshot::Snapshot>;

// How long an agent may take over a request of the daemon's own. An emulated host under load needs many seconds.
constexpr auto agent_answer_limit = std::chrono::seconds(60);
// How long the daemon waits for an answer that it can do without.
constexpr auto agent_patience = std::chrono::seconds(3);

// A VM whose guest has been renewed and has answered.
struct Launched {
  std::shared_ptr<Vm> vm;
  std::string id;
  proto::Sandbox::Tier tier = proto::Sandbox::BOOT;
};

enum class Purpose : uint8_t {
  serve,   // A client is waiting for it.
  branch,  // The same, and the guest keeps its boundaries.
  resume,  // The same, and the guest keeps its identity too.
  revive,  // The same, for a guest that may be hung: the VM is handed over whether or not it answers.
  trace,   // To see which pages it touches. It does not run the after-fork command.
  park,    // For the warm pool: it leaves the shells in stock to clients.
};

struct BootFiles {
  Fd kernel;
  Fd initramfs;
  std::string kernel_arguments;
  SnapshotPtr disk;  // Its description gives the shape.
};

// Turns shells into running guests.
class Launcher {
 public:
  Launcher(ShellStock& shells, Foreground& foreground, snapshot::PageServer& pages, std::string id_prefix = "")
      : shells_(shells), foreground_(foreground), pages_(pages), id_prefix_(std::move(id_prefix)) {}

  // For a sandbox.
  std::string new_id() const;

  // `id`, or a new one if it is empty, becomes the guest's host name. `meanwhile` runs while the guest has yet to
  // answer. The guest maps the caches of the sharing group `group`.
  using Meanwhile = std::function<void(const Launched&)>;
  Task<Launched> fork(SnapshotPtr snapshot, std::string group, std::string id, Purpose purpose,
                      Meanwhile meanwhile = nullptr);
  // `on_start` gets the VM as soon as there is one, so that the caller can stop a boot that is no longer wanted.
  Task<Launched> boot(BootFiles files, std::function<void(const std::shared_ptr<Vm>&)> on_start);

  // Builds shells for a snapshot that is likely to be forked. Throws if this host cannot run it.
  void expect(const SnapshotPtr& snapshot, const std::string& group) {
    shells_.expect(recipe_for(snapshot, group, Purpose::serve)->shape);
  }
  std::optional<std::string> why_unusable(const proto::SnapshotDescription& description) const;
  // Closes their restore plans, which hold a guest's registers, and their disks.
  void forget_closed_snapshots();
  // The same for all snapshots, to free descriptors. The next fork of each then takes longer.
  void forget_all_snapshots() { recipes_.clear(); }

 private:
  // What each fork of a snapshot would otherwise work out again.
  struct Recipe {
    std::weak_ptr<const snapshot::Snapshot> snapshot;
    KeyedShape shape;
    Fd plan;
    snapshot::OpenDisk disk;
  };
  struct KnownRecipe {
    std::weak_ptr<const Recipe> in_use;
    std::shared_ptr<const Recipe> kept;  // Unless the snapshot serves one resume, or one call to branch.
  };

  std::shared_ptr<const Recipe> recipe_for(const SnapshotPtr& snapshot, const std::string& group, Purpose purpose);
  void restore(Vm& vm, const Recipe& recipe, const std::shared_ptr<snapshot::MemoryImage>& image, Purpose purpose);

  ShellStock& shells_;
  Foreground& foreground_;
  snapshot::PageServer& pages_;
  std::string id_prefix_;
  std::map<std::string, KnownRecipe> recipes_;
};

// Has the agent forget its streams, take fresh entropy and the time, and an identity unless it resumes.
AgentLink::Answer renew(Vm& vm, const std::string& id, Purpose purpose);
// Stops and restarts a guest's processes, by way of its agent. Thawing also sets the wall clock.
// With `sync`, the frozen guest writes out its root file system.
AgentLink::Answer freeze(Vm& vm, bool sync = false, bool scrub = false);
AgentLink::Answer thaw(Vm& vm);
// Stops and restarts the vCPUs and the guest's time.
Task<> pause_vcpus(Vm& vm);
void resume_vcpus(Vm& vm);

}  // namespace forkd::pool
