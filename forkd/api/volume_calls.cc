#include "forkd/api/volume_calls.h"

#include <unistd.h>

#include "base/file.h"
#include "forkd/host/disk_quota.h"
#include "forkd/rpc/list_parts.h"
#include "forkd/volumes/volume_file.h"
#include "proto/wire_limits.h"

namespace forkd::volumes {
namespace {

struct VolumeCall {
  Task<Lease> lease(const proto::VolumeRef& request, Access access, std::string holder) const;
  Task<proto::Volume> make(const proto::CreateVolumeRequest& request, bool importing) const;
  Task<> receive_data(int file, uint64_t size_bytes) const;
  Task<> send_data(const proto::VolumeRef& request) const;
  Task<> remove(const proto::VolumeRef& request) const;

  daemon::Host& host;
  const daemon::SandboxTable& table;
  daemon::Call& call;
  const daemon::Tenant& caller;
};

Task<Lease> VolumeCall::lease(const proto::VolumeRef& request, Access access, std::string holder) const {
  const auto deadline = Clock::now() + daemon::checked_wait(request.wait_ms());
  Lease place = host.volumes.line_up(host.volumes.find(caller, request.name()), {access, std::move(holder)});
  co_await place.await_turn(call, deadline);
  co_return place;
}

Task<proto::Volume> VolumeCall::make(const proto::CreateVolumeRequest& request, bool importing) const {
  constexpr uint64_t min_volume_bytes = 16 * mib;
  const uint64_t size = request.size_bytes();
  if (size < min_volume_bytes || size > max_disk_bytes || size % mib != 0) {
    fail(ErrorCode::invalid_argument, "a volume's size must be a whole number of MiB from ",
         format_size(min_volume_bytes), " to ", format_size(max_disk_bytes), ", not ", format_size(size));
  }
  co_await daemon::require_room_for_volumes(host, table, caller, size);
  std::optional<Lease> draft(host.volumes.draft(caller, request.name(), size));
  const VolumePtr volume = draft->shared_volume();

  Fd file;
  bool allocated = false;
  co_await host.workers.run([&] {
    file = make_volume_file(host.volumes.folder(), volume->header);
    if (!importing) format_volume_file(file.get(), size);
    allocated = allocate_volume_file(file.get());
  });
  if (allocated) host.volumes.note_allocated(*volume);
  if (importing) co_await receive_data(file.get(), size);
  co_await host.workers.run([&] {
    check(::fsync(file.get()), "sync volume ", volume->name);
    name_volume_file(file.get(), volume->path);
    sync_folder(host.volumes.folder());
  });
  volume->lasting = true;
  draft.reset();
  co_return co_await host.volumes.describe(caller, volume);
}

Task<> VolumeCall::receive_data(int file, uint64_t size_bytes) const {
  proto::Reply ready;
  ready.mutable_done();
  call.send(std::move(ready));
  uint64_t reached = 0;
  for (bool complete = false; !complete;) {
    const std::optional<proto::Request> next = co_await call.next();
    call.throw_if_ended();
    if (!next->has_volume_data()) fail(ErrorCode::invalid_argument, "only `volume_data` can continue an import");
    const proto::VolumeData& data = next->volume_data();
    complete = data.end();
    if (data.bytes().empty()) continue;
    if (data.offset() < reached || data.offset() > size_bytes || data.bytes().size() > size_bytes - data.offset()) {
      fail(ErrorCode::invalid_argument, "the data at byte ", data.offset(), " is out of order, or beyond the volume");
    }
    reached = data.offset() + data.bytes().size();
    co_await host.workers.run(
        [&] { write_at(file, bytes_of(data.bytes()), blocks_offset + data.offset(), "the volume"); });
  }
}

Task<> VolumeCall::send_data(const proto::VolumeRef& request) const {
  const Lease held = co_await lease(request, Access::read, "an export");
  const Fd file = co_await held.open();
  const uint64_t size = held.volume().header.size_bytes();
  proto::Reply reply;
  // Measuring it also makes its holes show.
  proto::Volume description = co_await host.volumes.describe(caller, held.shared_volume());
  *reply.mutable_volume() = std::move(description);

  for (uint64_t offset = 0;;) {
    call.send(std::exchange(reply, {}));
    co_await call.until_writable();
    call.throw_if_ended();
    proto::VolumeData& data = *reply.mutable_volume_data();
    co_await host.workers.run([&] { data = read_volume_data(file.get(), offset, size); });
    if (data.bytes().empty()) co_return;
    offset = data.offset() + data.bytes().size();
  }
}

Task<> VolumeCall::remove(const proto::VolumeRef& request) const {
  const Lease held = co_await lease(request, Access::write, "its removal");
  const std::string& path = held.volume().path;
  co_await host.workers.run([&] {
    if (::unlink(path.c_str()) < 0 && errno != ENOENT) fail_errno(errno, cat("remove ", path));
    sync_folder(host.volumes.folder());
  });
  held.volume().lasting = false;
}

}  // namespace

bool is_volume_call(const proto::Request& request) {
  return request.has_create_volume() || request.has_list_volumes() || request.has_remove_volume() ||
         request.has_export_volume() || request.has_import_volume();
}

Task<> serve_volume_call(daemon::Host& host, const daemon::SandboxTable& table, daemon::Call& call,
                         const daemon::Tenant& caller, const proto::Request& request) {
  const VolumeCall work{host, table, call, caller};
  proto::Reply reply;
  reply.mutable_done();
  if (request.has_list_volumes()) {
    proto::VolumeList listed = co_await host.volumes.list(caller);
    *reply.mutable_volumes() = std::move(listed);
  } else if (request.has_remove_volume()) {
    co_await work.remove(request.remove_volume());
  } else if (request.has_export_volume()) {
    co_await work.send_data(request.export_volume());
  } else {
    const bool importing = request.has_import_volume();
    const proto::CreateVolumeRequest& wanted = importing ? request.import_volume() : request.create_volume();
    proto::Volume made = co_await work.make(wanted, importing);
    *reply.mutable_volume() = std::move(made);
  }
  daemon::finish_in_parts(call, std::move(reply));
}

}  // namespace forkd::volumes
