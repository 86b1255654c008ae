#include "forkd/audit/segments.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>

#include "base/error.h"
#include "base/file.h"
#include "base/folders.h"
#include "base/units.h"
#include "forkd/audit/record.h"

namespace forkd::audit {
namespace {

namespace fs = std::filesystem;

constexpr size_t name_digits = 16;
constexpr std::string_view name_ending = ".jsonl";
constexpr uint64_t segments_kept = 8;
constexpr size_t piece_bytes = 64 * kib;

template <typename Wanted>
std::vector<std::string> sorted_names(const std::string& folder, Wanted wanted) {
  std::error_code error;
  const fs::directory_iterator entries(folder, error);
  if (error && error != std::errc::no_such_file_or_directory) fail_errno(error.value(), cat("list ", folder));
  std::vector<std::string> names;
  for (const fs::directory_entry& entry : entries) {
    if (wanted(entry)) names.push_back(entry.path().filename());
  }
  std::ranges::sort(names);
  return names;
}

uint64_t first_number_in(const std::string& path) {
  return std::stoull(fs::path(path).filename());
}

// Zero if it is missing.
uint64_t size_of(const std::string& path) {
  std::error_code error;
  const uint64_t bytes = fs::file_size(path, error);
  return error ? 0 : bytes;
}

}  // namespace

std::vector<std::string> list_tenants(const std::string& log_folder) {
  return sorted_names(log_folder, [](const fs::directory_entry& entry) { return entry.is_directory(); });
}

std::vector<std::string> list_segments(const std::string& tenant_folder) {
  std::vector<std::string> paths = sorted_names(tenant_folder, [](const fs::directory_entry& entry) {
    const std::string name = entry.path().filename();
    return name.find_first_not_of("0123456789") == name_digits && name.substr(name_digits) == name_ending;
  });
  for (std::string& path : paths) path = cat(tenant_folder, "/", path);
  return paths;
}

SegmentWriter::SegmentWriter(const std::string& log_folder, std::string tenant, uint64_t keep_bytes)
    : folder_(cat(log_folder, "/", tenant)), tenant_(std::move(tenant)), keep_bytes_(keep_bytes) {}

void SegmentWriter::write(std::deque<std::string>& records) {
  if (next_number_ == 0) find_end();
  while (!records.empty()) {
    if (const uint64_t bytes = size_of(current_); bytes == 0 || bytes >= keep_bytes_ / segments_kept) start_segment();
    append_some(records);
  }
}

// A crash can leave half a line, which goes.
void SegmentWriter::find_end() {
  const std::vector<std::string> segments = list_segments(folder_);
  uint64_t number = 1;
  if (!segments.empty()) {
    current_ = segments.back();
    number = first_number_in(current_);
    const Fd file = open_file(current_, O_RDWR);
    std::string buffer(piece_bytes, '\0');
    uint64_t whole_bytes = 0;
    for (uint64_t offset = 0;; offset += buffer.size()) {
      const std::string_view piece(buffer.data(),
                                   read_fully(file.get(), std::as_writable_bytes(std::span(buffer)), current_));
      if (piece.empty()) break;
      number += std::ranges::count(piece, '\n');
      if (const size_t last = piece.rfind('\n'); last != std::string_view::npos) whole_bytes = offset + last + 1;
    }
    check(::ftruncate(file.get(), static_cast<off_t>(whole_bytes)), "truncate ", current_);
  }
  next_number_ = number;
}

void SegmentWriter::start_segment() {
  sync();
  make_folders(folder_);
  const std::string path = fmt::format("{}/{:0{}}{}", folder_, next_number_, name_digits, name_ending);
  open_file(path, O_WRONLY | O_CREAT);
  current_ = path;
  drop_oldest();
}

void SegmentWriter::append_some(std::deque<std::string>& records) {
  std::string lines;
  size_t count = 0;
  for (; count < records.size() && lines.size() < piece_bytes; ++count) {
    append_line(lines, next_number_ + count, records[count]);
  }
  const Fd file = open_file(current_, O_WRONLY);
  const uint64_t end = file_size(file.get());
  synced_ = false;
  try {
    write_at(file.get(), bytes_of(lines), end, current_);
  } catch (const Error&) {
    check(::ftruncate(file.get(), static_cast<off_t>(end)), "truncate ", current_);
    throw;
  }
  next_number_ += count;
  records.erase(records.begin(), records.begin() + static_cast<ptrdiff_t>(count));
}

// Makes room for the segment that has just begun. The record of that is on the disk before anything goes.
void SegmentWriter::drop_oldest() {
  const std::vector<std::string> segments = list_segments(folder_);
  uint64_t bytes = keep_bytes_ / segments_kept, dropped_bytes = 0;
  for (const std::string& path : segments) bytes += size_of(path);
  size_t count = 0;
  while (count + 1 < segments.size() && bytes - dropped_bytes > keep_bytes_)
    dropped_bytes += size_of(segments[count++]);
  if (count == 0) return;

  std::deque notice{make_record(tenant_, "rotated",
                                {{"from_seq", first_number_in(segments.front())},
                                 {"to_seq", first_number_in(segments[count]) - 1},
                                 {"bytes", dropped_bytes}})};
  append_some(notice);
  sync();
  for (size_t index = 0; index < count; ++index) {
    if (::unlink(segments[index].c_str()) < 0 && errno != ENOENT) fail_errno(errno, cat("remove ", segments[index]));
  }
}

void SegmentWriter::sync() {
  if (synced_) return;
  if (size_of(current_) > 0) {
    check(::fdatasync(open_file(current_, O_WRONLY).get()), "sync ", current_);
    sync_folder(folder_);
  }
  synced_ = true;
}

}  // namespace forkd::audit
