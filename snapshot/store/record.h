#pragma once

#include <array>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "base/error.h"
#include "base/locked.h"
#include "proto/snapshot.pb.h"
#include "snapshot/format/index.h"
#include "snapshot/store/data_folder.h"

namespace forkd::snapshot {

class Snapshot;

constexpr FileType manifest_file{"forkdMAN", format_version};
constexpr std::array<Space, 2> both_spaces{Space::memory, Space::disk};

std::string manifest_name(std::string_view id);
std::string index_name(std::string_view id, Space space);
std::string layer_name(std::string_view id, Space space);

// What the store keeps of every living snapshot, open or not: its manifest, and a claim on each file that it needs.
struct Record {
  struct Status {
    std::weak_ptr<const Snapshot> open;
    std::string problem;  // The latest that was found.
  };

  Record() = default;
  Record(DataFolder& folder, proto::Manifest checked, std::shared_ptr<const Record> root_record);

  const google::protobuf::RepeatedPtrField<proto::Layer>& layers(Space space) const;
  std::shared_ptr<StoredFile> file(const std::string& name) const { return files.at(name); }

  // Makes its files durable, but not their names in the folder.
  void sync() const;
  // Reads every byte from the disk again.
  void verify() const;

  proto::Manifest manifest;
  uint32_t version = format_version;
  std::shared_ptr<const Record> root;
  std::map<std::string, std::shared_ptr<StoredFile>> files;
  // If this is set, `manifest` holds only the ID, and `files` all that the snapshot might need.
  std::optional<Error> unreadable;

  mutable Locked<Status> status;
  mutable std::mutex opening;  // Lets those who ask together share one Snapshot.
};

// Reads the manifests that a folder holds when its store opens.
class RecordLoader {
 public:
  explicit RecordLoader(DataFolder& folder) : folder_(folder), found_(folder.claim_all()) {}

  // A manifest that is missing or damaged gives an unreadable record.
  std::shared_ptr<const Record> load(const std::string& id);
  std::vector<std::shared_ptr<const Record>> load_all();
  const std::map<std::string, std::shared_ptr<const Record>>& loaded() const { return loaded_; }

 private:
  std::shared_ptr<const Record> read(const std::string& id, bool with_root);

  DataFolder& folder_;
  std::vector<std::shared_ptr<StoredFile>> found_;
  std::map<std::string, std::shared_ptr<const Record>> loaded_;
};

// The same error, with the snapshot named.
Error about_snapshot(std::string_view id, const Error& error);
// Parses an index, and checks that it is the one that `record` describes.
Index parse_index_of(const Record& record, Space space, std::string_view bytes);

}  // namespace forkd::snapshot
