#include "tools/builder/cache_keys.h"

#include <map>

#include "base/units.h"
#include "files/tree_reader.h"
#include "snapshot/image/digest.h"

namespace forkd::builder {
namespace {

// Raise this version when a change to the builder makes the same step produce a different disk.
constexpr std::string_view key_version = "2";

// Hashes each field with its length, so that two different lists of fields never give the same input.
class KeyHasher {
 public:
  KeyHasher& add(std::string_view field) {
    hasher_.add(cat(field.size(), ":"));
    hasher_.add(field);
    return *this;
  }
  template <typename Words>
  KeyHasher& add_all(const Words& words) {
    add(cat(words.size()));
    for (const std::string& word : words) add(word);
    return *this;
  }
  std::string finish() {
    const std::string digest = std::move(hasher_).finish();
    return digest.substr(digest.find(':') + 1);
  }

 private:
  image::Hasher hasher_;
};

// Adds all that a copy sends to the key, except modification times, which differ between any two checkouts.
void add_tree(const std::string& path, KeyHasher& key) {
  // The digests are sorted by path, since a folder lists its entries in any order.
  std::map<std::string, std::string> digests;
  std::string current;
  std::optional<image::Hasher> contents;
  const auto close_entry = [&] {
    if (contents) digests[current] = std::move(*contents).finish();
  };
  files::ItemSender sender(64 * kib, [&](const proto::FileItems& items) {
    for (const proto::FileItem& item : items.items()) {
      if (item.has_entry()) {
        close_entry();
        const proto::FileInfo& entry = item.entry();
        current = entry.path();
        contents.emplace().add(cat(static_cast<int>(entry.kind()), " ", entry.mode(), " ", entry.link_target().size(),
                                   " ", entry.link_target()));
      } else {
        contents.value().add(item.contents());
      }
    }
  });
  files::read_tree(path, files::Follow::yes, sender);
  sender.end();
  close_entry();
  for (const auto& [name, digest] : digests) key.add(name).add(digest);
}

}  // namespace

std::string base_key(std::string_view origin, uint64_t disk_bytes, std::string_view kernel_digest,
                     std::string_view kernel_release, const std::string& modules) {
  KeyHasher key;
  key.add(key_version).add(origin).add(cat(disk_bytes)).add(kernel_digest).add(kernel_release);
  if (!modules.empty()) add_tree(modules, key);
  return key.finish();
}

std::string step_key(std::string_view previous_key, const Step& step) {
  const proto::Command& command = step.command;
  KeyHasher key;
  key.add(previous_key).add(command.user()).add(command.workdir()).add_all(command.argv()).add_all(command.env());
  key.add_all(step.allow).add_all(step.secrets).add(step.copy_to);
  if (step.is_copy()) {
    // A file keeps its name if it goes into a folder.
    const bool is_folder = S_ISDIR(files::status_of(files::place_of(step.copy_from), files::Follow::yes).st_mode);
    key.add(is_folder ? "" : files::split_path(step.copy_from).name);
    add_tree(step.copy_from, key);
  }
  return key.finish();
}

}  // namespace forkd::builder
