#pragma once

#include <map>
#include <string>

#include "tests/fuzz/script.h"

// Turns a script into a snapshot's files. What the script leaves out is filled in as a writer would.
namespace forkd::fuzz::stored {

// The first snapshot is the root of the second. A patch overwrites bytes of a file, under its checksum or over it.
enum Kind : uint8_t { snapshot_of = 1, patch, as_bundle };
enum OfSnapshot : uint8_t { description = 1, memory, disk, more_manifest };
enum OfSpace : uint8_t { chunk = 1, extent };
// Of chunks, extents and patches. A chunk without bytes is raw.
enum Detail : uint8_t {
  stored_bytes = 1,
  page_count,
  layer_number,
  stored_size,
  encoding,
  first_page,
  chunk_number,
  position,
  file_number,
  breaks_checksum,
};

// Returns the name that leads to the last snapshot.
std::string write_state_folder(const Script& script, const std::string& state_dir);

struct BundleFiles {
  std::string bundle;
  std::map<std::string, std::string> blobs;  // By digest.
};
BundleFiles make_bundle(const Script& script);

}  // namespace forkd::fuzz::stored
