#include "forkd/sandbox/booter.h"

namespace forkd::daemon {

Task<Created> Booter::boot(Call& call, Tenant& tenant, const proto::BootRequest& request) const {
  Order order{call, tenant, request.options()};
  creator.check(order);
  const proto::SnapshotDescription description = describe_boot(request, launcher.cpu());
  co_await creator.lease_volumes(order);
  co_await creator.admit(order, request.vcpus(), request.memory_bytes(), 0);
  const uint64_t disk_room = co_await quota.require_room(tenant);
  pool::SnapshotPtr stored;
  if (!request.snapshot().empty()) stored = co_await snapshots.resolve(tenant, request.snapshot());
  pool::BootFiles files = co_await uploads.receive(call, description, stored, disk_room);
  files.kernel_arguments = request.kernel_arguments();
  const pool::SnapshotPtr disk = files.disk;
  const std::function<void(const std::shared_ptr<pool::Vm>&)> stop_if_cancelled = [&call](const auto& vm) {
    call.throw_if_ended();
    call.on_cancel([weak = std::weak_ptr(vm)] {
      if (const auto booting = weak.lock()) booting->stop(Error(ErrorCode::cancelled, "the call was cancelled"));
    });
  };
  pool::Launched launched = co_await launcher.boot(std::move(files), stop_if_cancelled);
  co_return co_await creator.enrol_booted(order, std::move(launched), disk);
}

}  // namespace forkd::daemon
