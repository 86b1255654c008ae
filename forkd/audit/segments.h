#pragma once

#include <deque>
#include <string>
#include <vector>

// The files of the audit log: a folder for each tenant, with files that are named by the number of their first record.
// Every call here waits for the disk.
namespace forkd::audit {

// Both are sorted, and empty if the folder is missing.
std::vector<std::string> list_tenants(const std::string& log_folder);
std::vector<std::string> list_segments(const std::string& tenant_folder);

// Appends to one tenant's files. It holds no descriptor between calls, so an operator can move any of them away.
class SegmentWriter {
 public:
  SegmentWriter(const std::string& log_folder, std::string tenant, uint64_t keep_bytes);

  // Removes each record once it is written. If this throws, the files end with a whole line and the rest are left.
  void write(std::deque<std::string>& records);
  void sync();

 private:
  void find_end();
  void start_segment();
  void append_some(std::deque<std::string>& records);
  void drop_oldest();

  std::string folder_;
  std::string tenant_;
  uint64_t keep_bytes_;
  uint64_t next_number_ = 0;  // Zero until the folder has been read.
  std::string current_;
  bool synced_ = true;
};

}  // namespace forkd::audit
