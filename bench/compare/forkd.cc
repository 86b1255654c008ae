// forkd, as any client sees it.
#include "bench/compare/contender.h"
#include "bench/probe_client.h"
#include "bench/rig.h"

namespace forkd::bench {
namespace {

class ForkdClone final : public Clone {
 public:
  ForkdClone(Rig& rig, proto::Sandbox::Tier tier) : rig_(rig), tier_(tier) { rig.serve_from(tier); }
  ForkdClone(const ForkdClone&) = delete;
  ForkdClone& operator=(const ForkdClone&) = delete;
  ~ForkdClone() override {
    try {
      if (!sandbox_.id().empty()) rig_.tenant().remove(sandbox_.id());
      // The refill must not run into another row's time.
      rig_.await_refills();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the daemon has failed, as the next call will say
    }
  }

  void start(const Argv& first_command) override {
    // The reply to `create` follows an answer of the guest's.
    sandbox_ = first_command.empty() ? rig_.create() : rig_.run_job(first_command);
    if (sandbox_.tier() != tier_) fail(ErrorCode::internal, "another tier than the one to be measured has served");
  }
  void run(const Argv& argv) override { run_or_throw(rig_.tenant(), sandbox_.id(), argv); }
  pid_t pid() const override { return static_cast<pid_t>(sandbox_.vmm_pid()); }

 private:
  Rig& rig_;
  proto::Sandbox::Tier tier_;
  proto::Sandbox sandbox_;
};

class Forkd final : public Contender {
 public:
  explicit Forkd(const GuestFiles& guest) : rig_(guest) {}

  std::string version() const override { return FORKD_VERSION; }

  std::unique_ptr<Clone> prepare(HeadStart head_start) override {
    return std::make_unique<ForkdClone>(
        rig_, head_start == HeadStart::restore ? proto::Sandbox::CLAIM : proto::Sandbox::FORK);
  }

 private:
  Rig rig_;
};

}  // namespace

std::unique_ptr<Contender> make_forkd(const GuestFiles& guest) {
  return std::make_unique<Forkd>(guest);
}

}  // namespace forkd::bench
