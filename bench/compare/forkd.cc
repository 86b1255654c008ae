// forkd, as any client sees it.
#include <fcntl.h>

#include "base/file.h"
#include "bench/compare/contender.h"
#include "bench/load.h"
#include "bench/own_daemon.h"
#include "bench/probe_client.h"
#include "tools/builder/boot.h"
#include "tools/builder/startup.h"

namespace forkd::bench {
namespace {

constexpr const char* golden_name = "golden";

class ForkdClone final : public Clone {
 public:
  ForkdClone(client::Client& client, proto::Sandbox::Tier tier) : client_(client), tier_(tier) {}
  ForkdClone(const ForkdClone&) = delete;
  ForkdClone& operator=(const ForkdClone&) = delete;
  ~ForkdClone() override {
    try {
      if (!sandbox_.id().empty()) client_.remove(sandbox_.id());
      // The refill must not run into another row's time.
      await_refills(client_, 1, tier_ == proto::Sandbox::CLAIM ? 1 : 0);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the daemon has failed, as the next call will say
    }
  }

  void start(const Argv& first_command) override {
    sandbox_ = client_.create(golden_name);
    if (sandbox_.tier() != tier_) fail(ErrorCode::internal, "another tier than the one to be measured has served");
    run(first_command);
  }
  // The reply to `create` follows an answer of the guest's.
  void run(const Argv& argv) override {
    if (!argv.empty()) run_or_throw(client_, sandbox_.id(), argv);
  }
  pid_t pid() const override { return static_cast<pid_t>(sandbox_.vmm_pid()); }

 private:
  client::Client& client_;
  proto::Sandbox::Tier tier_;
  proto::Sandbox sandbox_;
};

class Forkd final : public Contender {
 public:
  explicit Forkd(const GuestFiles& guest) : client_((daemon_.start(), daemon_.connect())) {
    const builder::Options options{.memory_bytes = guest.memory_bytes};
    if (!guest.is_linux()) {
      builder::build_probe(client_, golden_name, options);
      return;
    }
    const Fd disk = open_file(guest.disk, O_RDONLY);
    const proto::BootRequest request = builder::boot_request({.disk_bytes = file_size(disk.get())}, options);
    const builder::Kernel kernel{.image = read_file(guest.kernel), .initramfs = read_file(guest.agent_initramfs)};
    proto::Startup startup;
    *startup.mutable_warm_up() = client::make_command(builder::default_warm_up());
    const builder::Workshop booted(client_, builder::boot(client_, request, kernel, disk.get(), options), options);
    builder::start_and_commit(booted, startup, golden_name, options);
  }

  std::string version() const override { return FORKD_VERSION; }

  std::unique_ptr<Clone> prepare(HeadStart head_start) override {
    const bool wants_pool = head_start == HeadStart::restore;
    if (wants_pool && !has_pool_) client_.set_pool(golden_name, 1);
    if (!wants_pool && has_pool_) client_.remove_pool(golden_name);
    has_pool_ = wants_pool;
    await_refills(client_, 1, wants_pool ? 1 : 0);
    return std::make_unique<ForkdClone>(client_, wants_pool ? proto::Sandbox::CLAIM : proto::Sandbox::FORK);
  }

 private:
  OwnDaemon daemon_;
  client::Client client_;
  bool has_pool_ = false;
};

}  // namespace

std::unique_ptr<Contender> make_forkd(const GuestFiles& guest) {
  return std::make_unique<Forkd>(guest);
}

}  // namespace forkd::bench
