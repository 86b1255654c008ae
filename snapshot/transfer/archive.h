#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "snapshot/transfer/artifact.h"

struct archive;

// The export file: an OCI image layout in a tar archive, in an order that lets it be read from a pipe.
namespace forkd::transfer {

class ArchiveWriter {
 public:
  // Writes all that comes before the blobs. `name` is the one to suggest to an import, and may be empty. The
  // descriptor is borrowed, and `what` names it in errors.
  ArchiveWriter(int fd, std::string what, std::string_view manifest, const std::string& name);
  ArchiveWriter(const ArchiveWriter&) = delete;
  ArchiveWriter& operator=(const ArchiveWriter&) = delete;

  // Checks the blob against its digest on the way.
  void add(const Descriptor& blob, const BlobReader& read);
  void finish();

 private:
  void begin_file(const std::string& path, uint64_t bytes);
  void add_file(const std::string& path, std::string_view contents);
  void write(std::string_view bytes);
  void require(bool succeeded) const;
  void abandon(archive* writer);

  int fd_;
  std::string what_;
  std::unique_ptr<archive, std::function<void(archive*)>> archive_;
};

class ArchiveReader final : public ArtifactSource {
 public:
  // Reads up to the manifest. The archive may be compressed, and in any order if the borrowed descriptor can seek.
  ArchiveReader(int fd, std::string what);

  const std::string& manifest() const { return manifest_; }
  // The one that the file suggests, unchecked. It may be empty.
  const std::string& name() const { return name_; }
  // Those of these that are not fetched are checked as they pass, or else by check_rest().
  void expect(std::vector<Descriptor> blobs) { unchecked_ = std::move(blobs); }
  void fetch(const Descriptor& blob, const Sink& sink) override;
  void check_rest() override;
  // Reads the rest of a pipe, so that its writer does not fail.
  void drain() const;

 private:
  void open();
  // Returns the file's size, or nothing at the end of the archive.
  std::optional<uint64_t> skip_to(const std::string& path);
  uint64_t find(const std::string& path);
  void read_current(const Sink& sink);
  void read_blob(const Descriptor& blob, uint64_t found_bytes, const Sink& sink);
  void check_blob(const Descriptor& blob, uint64_t found_bytes);
  [[noreturn]] void fail_reading() const;

  int fd_;
  int64_t start_;  // Negative if it cannot seek.
  std::string what_;
  std::unique_ptr<archive, int (*)(archive*)> archive_;
  std::string manifest_;
  std::string name_;
  std::vector<Descriptor> unchecked_;
};

}  // namespace forkd::transfer
