#pragma once

#include <string>
#include <vector>

#include "tests/image/disk_inspector.h"
#include "tests/support/temp_dir.h"

namespace forkd::test {

// Writes an OCI layout piece by piece, so that a test can make what no builder would. Digests come from coreutils.
class MadeUpImage {
 public:
  // Runs `script` in an empty folder and packs `members`, which are tar's arguments, in their order.
  void add_layer(const std::string& script, const std::string& members, const std::string& compress = "gzip");
  // Stores a manifest of the layers so far. Returns its descriptor, with `more` among the fields.
  std::string add_manifest(const std::string& more = "");
  std::string add_blob(const std::string& bytes, const std::string& more = "");
  // These return the layout's path.
  std::string write_index(const std::string& descriptors);
  std::string finish() { return write_index(add_manifest()); }

  std::string layout() const { return work / "layout"; }
  std::string blob_path(const std::string& descriptor) const;
  // What a script prints, in the folder that holds the layout.
  std::string shell(const std::string& script) const;

  TempDir work;
  std::string algorithm = "sha256";
  std::string architecture = "amd64";
  std::string settings = "null";
  std::vector<std::string> layers;    // Descriptors.
  std::vector<std::string> diff_ids;  // In quotes.
  std::string config;                 // The last manifest's descriptor of it.
};

std::string digest_in(const std::string& descriptor);
std::string index_of(const std::string& descriptors);
// Fields for a descriptor.
std::string for_platform(const std::string& architecture, const std::string& variant = "");
std::string named(const std::string& name);

// Imports to a disk of 32 MiB.
DiskInspector imported_disk(const std::string& source);
// The sorted names in a folder, with spaces between them.
std::string names_in(const DiskInspector& disk, const std::string& folder);

}  // namespace forkd::test
