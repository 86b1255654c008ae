#include "tools/builder/builder.h"

#include <chrono>
#include <filesystem>

#include "base/error.h"
#include "base/file.h"
#include "base/install_paths.h"
#include "proto/wire_limits.h"
#include "snapshot/image/archive_reader.h"
#include "snapshot/image/debian.h"
#include "snapshot/image/disk_chunks.h"
#include "snapshot/image/initramfs.h"
#include "snapshot/image/source.h"
#include "snapshot/image/tree_writer.h"

namespace forkd::builder {
namespace {

using client::Client;

constexpr size_t boot_part_bytes = 1 * mib;
constexpr uint64_t min_disk_bytes = 1 * mib;

// What commands commonly touch. Files that it reads end up in memory that all clones share.
constexpr std::string_view debian_warm_up = "python3 -c 'import json, os, re, subprocess' && git --version && ls /";

struct Kernel {
  std::string file;
  std::string modules;  // Empty if there are none.
  std::string release;
};

struct Disk {
  Fd file;
  image::Imported imported;
};

// Reports a growing count, now and then.
class Meter {
 public:
  Meter(const Options& options, std::string_view verb) : options_(options), verb_(verb) {}

  void add(uint64_t bytes) {
    bytes_ += bytes;
    const auto now = std::chrono::steady_clock::now();
    if (now - reported_ < std::chrono::seconds(5)) return;
    reported_ = now;
    options_.progress(cat("  ", format_size(bytes_), " ", verb_));
  }

 private:
  const Options& options_;
  std::string_view verb_;
  uint64_t bytes_ = 0;
  std::chrono::steady_clock::time_point reported_ = std::chrono::steady_clock::now();
};

std::string require_installed(std::string path, std::string_view remedy) {
  if (!std::filesystem::exists(path)) fail(ErrorCode::not_found, path, " is missing; ", remedy);
  return path;
}

uint64_t checked_size(std::string_view option, uint64_t bytes, uint64_t least, uint64_t most) {
  if (bytes < least || bytes > most) {
    fail(ErrorCode::invalid_argument, option, " must be between ", format_size(least), " and ", format_size(most),
         ", not ", format_size(bytes));
  }
  // "1.1G" is no whole number of pages.
  return (bytes + mib - 1) / mib * mib;
}

// The daemon checks all this too, but only after the minutes that an image can take.
proto::BootRequest boot_request(const Options& options, uint64_t default_memory, uint64_t default_disk) {
  if (options.vcpus < 1 || options.vcpus > max_vcpus) {
    fail(ErrorCode::invalid_argument, "--vcpus must be between 1 and ", max_vcpus);
  }
  proto::BootRequest request;
  request.set_vcpus(options.vcpus);
  request.set_memory_bytes(
      checked_size("--memory", options.memory_bytes.value_or(default_memory), min_memory_bytes, max_memory_bytes));
  request.set_disk_bytes(
      checked_size("--disk", options.disk_bytes.value_or(default_disk), min_disk_bytes, max_disk_bytes));
  request.set_kernel_arguments(options.kernel_arguments);
  request.mutable_options()->set_remove_on_disconnect(true);
  return request;
}

// Only the daemon knows what a name may be. Looking it up finds a bad one before the work is done.
void check_name(Client& client, const std::string& name) {
  try {
    client.inspect_snapshot(name);
  } catch (const Error& error) {
    if (error.code() == ErrorCode::invalid_argument || error.code() == ErrorCode::unavailable) throw;
  }
}

Kernel choose_kernel(const Options& options) {
  if (options.kernel.empty()) {
    if (!options.modules.empty()) fail(ErrorCode::invalid_argument, "--modules needs --kernel");
    constexpr std::string_view remedy = "run tools/fetch-kernel, or pass --kernel";
    const std::string file = require_installed(shared_file("kernel/vmlinuz"), remedy);
    const std::string release = read_file(require_installed(shared_file("kernel/release"), remedy));
    return {file, shared_file("kernel/modules"), release.substr(0, release.find('\n'))};
  }
  if (options.modules.empty()) return {.file = options.kernel};
  const auto folder = std::filesystem::canonical(require_installed(options.modules, "check --modules"));
  return {options.kernel, folder, folder.filename()};
}

Disk make_disk(const std::string& source, const Kernel& kernel, uint64_t disk_bytes, const Options& options) {
  options.progress(cat("Writing a disk of ", format_size(disk_bytes), " from ", source));
  image::TreeWriter tree(disk_bytes);
  Meter meter(options, "written");
  image::Imported imported =
      image::import_source(source, tree, {options.progress, [&](uint64_t bytes) { meter.add(bytes); }});

  if (!kernel.modules.empty()) {
    const std::string folder = cat("lib/modules/", kernel.release, "/");
    tree.remove(folder);
    image::read_folder(kernel.modules, [&](image::Entry& entry) {
      entry.path.insert(0, folder);
      if (!entry.hard_link.empty()) entry.hard_link.insert(0, folder);
      // Whoever unpacked the kernel here means nothing to the guest.
      entry.attributes.uid = entry.attributes.gid = 0;
      entry.attributes.extended.clear();
      tree.add(entry);
    });
  }
  return {std::move(tree).finish(), std::move(imported)};
}

void send_file(std::string_view bytes, std::string* (proto::BootPart::*field)(), const Client::SendPart& send) {
  for (size_t offset = 0; offset < bytes.size(); offset += boot_part_bytes) {
    proto::BootPart part;
    *(part.*field)() = bytes.substr(offset, boot_part_bytes);
    send(std::move(part));
  }
}

void send_disk(int disk, const Options& options, const Client::SendPart& send) {
  Meter meter(options, "sent");
  proto::BootPart part;
  size_t bytes = 0;
  image::read_disk_chunks(disk, [&](proto::DiskChunk chunk) {
    bytes += chunk.ByteSizeLong();
    *part.add_disk() = std::move(chunk);
    if (bytes < boot_part_bytes) return;
    send(std::exchange(part, {}));
    meter.add(std::exchange(bytes, 0));
  });
  if (bytes > 0) send(std::move(part));
}

void run_step(Client& client, const proto::Sandbox& sandbox, const proto::Command& command) {
  const client::RunResult result = client.run_command(sandbox.id(), command);
  if (result.status != 0) {
    fail(ErrorCode::guest_failed, "`", *command.argv().rbegin(), "` ended with status ", result.status,
         " in the new sandbox: ", printable(result.err));
  }
}

proto::Snapshot publish(Client& client, const proto::Sandbox& sandbox, const std::string& name,
                        const std::optional<proto::Command>& warm_up, const Options& options) {
  proto::CommitRequest commit;
  commit.set_sandbox(sandbox.id());
  commit.set_name(name);
  commit.set_record_working_set(true);
  proto::Snapshot snapshot;
  try {
    if (warm_up) {
      options.progress("Warming up");
      run_step(client, sandbox, *warm_up);
      // Otherwise each clone would write the same dirty pages to its own disk.
      run_step(client, sandbox, client::make_command({"sync"}));
      *commit.mutable_warm_up() = *warm_up;
    }
    options.progress("Saving the snapshot");
    snapshot = client.commit(commit);
  } catch (const Error&) {
    try {
      client.remove(sandbox.id());
    } catch (const Error& second) {
      // The first error is the one to throw.
      if (second.code() != ErrorCode::not_found) options.progress(second.what());
    }
    throw;
  }
  client.remove(sandbox.id());
  return snapshot;
}

}  // namespace

proto::Sandbox boot_probe(Client& client, const Options& options) {
  proto::BootRequest request = boot_request(options, 256 * mib, 16 * mib);
  request.set_source("probe");
  const std::string kernel = read_file(
      options.kernel.empty() ? require_installed(shared_file("probe-guest"), "run tools/build") : options.kernel);
  options.progress("Booting the probe guest");
  return client.boot(request,
                     [&](const Client::SendPart& send) { send_file(kernel, &proto::BootPart::mutable_kernel, send); });
}

proto::Sandbox boot_linux(Client& client, const std::string& source, const Options& options) {
  proto::BootRequest request = boot_request(options, 512 * mib, 4 * gib);
  const Kernel kernel = choose_kernel(options);
  const std::string kernel_bytes = read_file(kernel.file);
  const std::string initramfs =
      image::make_initramfs(require_installed(sibling_program("forkd-init"), "run tools/build"), kernel.modules);

  const std::string from =
      source.empty() ? image::debian_tarball(options.remake_default_image, options.progress) : source;
  const Disk disk = make_disk(from, kernel, request.disk_bytes(), options);
  request.set_source(source.empty() ? "debian:12" : disk.imported.description);
  *request.mutable_defaults() = disk.imported.defaults;
  if (source.empty()) request.mutable_defaults()->add_env("LANG=C.UTF-8");

  options.progress("Sending the kernel and the disk");
  return client.boot(request, [&](const Client::SendPart& send) {
    send_file(kernel_bytes, &proto::BootPart::mutable_kernel, send);
    send_file(initramfs, &proto::BootPart::mutable_initramfs, send);
    send_disk(disk.file.get(), options, send);
    options.progress("Booting");
  });
}

proto::Snapshot build_probe(Client& client, const std::string& name, const Options& options) {
  check_name(client, name);
  return publish(client, boot_probe(client, options), name, std::nullopt, options);
}

proto::Snapshot build_linux(Client& client, const std::string& name, const std::string& source,
                            const Options& options) {
  check_name(client, name);
  // Nothing is known of what another image holds.
  std::optional<proto::Command> warm_up;
  if (source.empty()) warm_up = client::make_command({"bash", "-c", std::string(debian_warm_up)});
  return publish(client, boot_linux(client, source, options), name, warm_up, options);
}

}  // namespace forkd::builder
