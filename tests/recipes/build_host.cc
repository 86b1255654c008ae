#include "tests/recipes/build_host.h"

#include <unistd.h>

#include <csignal>
#include <filesystem>

#include "base/file.h"
#include "base/install_paths.h"
#include "snapshot/store/record.h"
#include "snapshot/store/store.h"
#include "tests/image/disk_inspector.h"
#include "tests/recipes/cpu_feature.h"

namespace forkd::test {

BuildHost::Result BuildHost::attempt(std::vector<std::string> arguments) const {
  arguments.insert(arguments.begin(), {sibling_program("forkctl"), "--socket", daemon.socket_path()});
  const Fd out = make_memory_file("out"), err = make_memory_file("err");
  const int status = Child(arguments, {.descriptors = {{out.get(), STDOUT_FILENO}, {err.get(), STDERR_FILENO}}}).wait();
  return {status, read_file(cat("/proc/self/fd/", out.get())), read_file(cat("/proc/self/fd/", err.get()))};
}

std::string BuildHost::forkctl(const std::vector<std::string>& arguments) const {
  Result result = attempt(arguments);
  if (result.status != 0) fail(ErrorCode::internal, "forkctl ended with status ", result.status, ":\n", result.err);
  if (result.out.ends_with('\n')) result.out.pop_back();
  return std::move(result.out);
}

std::string BuildHost::readable_state() {
  if (!copy_) {
    daemon.stop(SIGTERM);
    copy_.emplace();
    if (std::filesystem::exists(emulated_disk())) {
      shell_output(cat("debugfs -R 'rdump / ", copy_->path(), "' ", emulated_disk()));
    }
  }
  return std::filesystem::exists(emulated_disk()) ? copy_->path() : daemon.state_dir();
}

std::vector<bool> BuildHost::search_state(const std::vector<std::string>& texts) {
  const std::string state = readable_state();
  std::vector<bool> found(texts.size());
  const auto search = [&](std::string_view bytes) {
    for (size_t i = 0; i < texts.size(); ++i) found[i] = found[i] || bytes.find(texts[i]) != std::string_view::npos;
  };
  search(daemon.log());
  for (const auto& entry : std::filesystem::recursive_directory_iterator(state)) {
    if (entry.is_regular_file()) search(read_file(entry.path()));
  }
  snapshot::Store store(state);
  snapshot::ChunkDecoder decoder;
  for (const proto::Snapshot& listed : store.list()) {
    const auto opened = store.resolve(listed.id());
    for (const snapshot::Space space : snapshot::both_spaces) {
      for (const snapshot::ChunkEntry& chunk : opened->index(space).chunks) {
        search(text_of(decoder.read(opened->layers(space)[chunk.layer]->open().get(), chunk)));
      }
    }
  }
  return found;
}

std::string BuildHost::check_disk(const std::string& snapshot) {
  snapshot::Store store(readable_state());
  const auto opened = store.resolve(snapshot);
  const Fd disk = make_memory_file("disk");
  check(::ftruncate(disk.get(), static_cast<off_t>(opened->description().disk_bytes())), "size the disk");
  const snapshot::Index& index = opened->index(snapshot::Space::disk);
  snapshot::ChunkDecoder decoder;
  for (const snapshot::Extent& extent : index.extents) {
    const snapshot::ChunkEntry& chunk = index.chunks[extent.chunk];
    const auto pages = decoder.read(opened->layers(snapshot::Space::disk)[chunk.layer]->open().get(), chunk);
    write_at(disk.get(), pages.subspan(extent.position * page_bytes, extent.count * page_bytes),
             extent.first * page_bytes, "the disk");
  }
  return shell_output("e2fsck -fn /dev/fd/3 2>&1; echo status $?", disk.get());
}

void BuildHost::add_unknown_cpu_feature(const std::string& snapshot_id) {
  const std::string name = snapshot::manifest_name(snapshot_id), path = cat(readable_state(), "/snapshots/data/", name);
  require_unknown_cpu_feature(path);
  if (std::filesystem::exists(emulated_disk())) {
    shell_output(cat("printf 'cd /snapshots/data\\nrm ", name, "\\nwrite ", path, " ", name, "\\n' | debugfs -w -f - ",
                     emulated_disk()));
  }
  start();
}

}  // namespace forkd::test
