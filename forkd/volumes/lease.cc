#include "forkd/volumes/lease.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include "base/async/workers.h"
#include "base/error.h"
#include "base/file.h"
#include "forkd/rpc/call.h"
#include "forkd/volumes/volume_file.h"

namespace forkd::volumes {
namespace {

struct OpenVolume {
  Fd file;
  bool locked = false;
};

OpenVolume open_and_try_lock(const Volume& volume, Access access) {
  if (!volume.problem.empty()) fail(ErrorCode::damaged, "volume ", volume.name, " is unusable: ", volume.problem);
  OpenVolume opened{open_file(volume.path, access == Access::write ? O_RDWR : O_RDONLY)};
  turn_off_read_ahead(opened.file.get());
  opened.locked = ::flock(opened.file.get(), (access == Access::write ? LOCK_EX : LOCK_SH) | LOCK_NB) == 0;
  if (!opened.locked && errno != EWOULDBLOCK) fail_errno(errno, cat("lock volume ", volume.name));
  return opened;
}

}  // namespace

uint64_t allocated_bytes(const std::string& path) {
  struct stat status{};
  return ::stat(path.c_str(), &status) == 0 ? status.st_blocks * S_BLKSIZE : 0;
}

void fail_no_such_volume(std::string_view name) {
  fail(ErrorCode::not_found, "there is no volume ", name, "; see `forkctl volume ls`");
}

Lease::Lease(VolumePtr volume, Claim claim, std::function<void(const Volume&)> on_last)
    : volume_(std::move(volume)), on_last_(std::move(on_last)) {
  std::list<Claim>& claims = volume_->claims;
  const auto place = claim.granted ? claims.begin() : claims.end();
  claim_ = claims.insert(place, std::move(claim));
}

Lease::~Lease() {
  if (!volume_) return;
  volume_->claims.erase(claim_);
  volume_->changed.notify_all();
  if (volume_->claims.empty() && !volume_->lasting) on_last_(*volume_);
}

// The first that is not leaving, if there is one.
const Claim* Lease::obstacle() const {
  const Claim* found = nullptr;
  for (auto earlier = volume_->claims.begin(); earlier != claim_; ++earlier) {
    if (earlier->access == Access::read && claim_->access == Access::read) continue;
    found = &*earlier;
    if (!found->leaving) break;
  }
  return found;
}

Task<> Lease::await_turn(daemon::Call& call, Clock::time_point deadline) const {
  call.on_cancel([volume = volume_] { volume->changed.notify_all(); });
  const OnExit forget([&call] { call.on_cancel(nullptr); });
  for (;;) {
    call.throw_if_ended();
    if (!volume_->lasting) fail_no_such_volume(volume_->name);
    const Claim* other = obstacle();
    if (other == nullptr) break;
    if (!other->leaving && Clock::now() >= deadline) {
      const char* use = other->access == Access::write ? "writing" : "reading";
      fail(ErrorCode::conflict, "volume ", volume_->name, other->granted ? " is held for " : " is awaited for ", use,
           " by ", other->holder, "; --wait waits for your turn");
    }
    co_await volume_->changed.wait(other->leaving ? Clock::time_point::max() : deadline);
  }
  claim_->granted = true;
}

Fd Lease::open_without_waiting() const {
  return open_and_try_lock(*volume_, claim_->access).file;
}

Task<Fd> Lease::open() const {
  const auto deadline = Clock::now() + std::chrono::seconds(60);
  // The sandbox may end meanwhile, and the lease with it.
  const VolumePtr volume = volume_;
  const Access access = claim_->access;
  for (;;) {
    OpenVolume opened;
    co_await run_blocking([&] { opened = open_and_try_lock(*volume, access); });
    if (opened.locked) co_return std::move(opened.file);
    if (Clock::now() > deadline) fail(ErrorCode::conflict, "some process on the host keeps ", volume->path, " locked");
    co_await sleep_for(std::chrono::milliseconds(2));
  }
}

}  // namespace forkd::volumes
