#include "forkd/audit/reader.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <boost/json/monotonic_resource.hpp>
#include <boost/json/parse.hpp>

#include "base/error.h"
#include "base/fd.h"
#include "base/units.h"
#include "forkd/audit/record.h"
#include "forkd/audit/segments.h"

namespace forkd::audit {
namespace {

std::optional<std::string_view> text_in(const Fields& object, std::string_view key) {
  const boost::json::value* value = object.if_contains(key);
  if (value == nullptr || !value->is_string()) return std::nullopt;
  return value->get_string();
}

}  // namespace

LineCursor::LineCursor(const std::string& tenant_folder) {
  std::ranges::move(list_segments(tenant_folder), std::back_inserter(segments_));
}

std::optional<std::string_view> LineCursor::next() {
  for (;;) {
    if (const size_t end = buffer_.find('\n', consumed_); end != std::string::npos) {
      const size_t start = std::exchange(consumed_, end + 1);
      return std::string_view(buffer_).substr(start, end - start);
    }
    if (segments_.empty()) return std::nullopt;
    buffer_.erase(0, std::exchange(consumed_, 0));
    if (read_more()) continue;
    // What is left is a line that is being written.
    buffer_.clear();
    segments_.pop_front();
    offset_ = 0;
  }
}

bool LineCursor::read_more() {
  constexpr size_t piece_bytes = 64 * kib;
  const std::string& path = segments_.front();
  const Fd file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  // It was rotated away, and a later record says so.
  if (!file && errno == ENOENT) return false;
  check(file.get(), "open ", path);
  const size_t kept = buffer_.size();
  buffer_.resize(kept + piece_bytes);
  const size_t count =
      check(::pread(file.get(), &buffer_[kept], piece_bytes, static_cast<off_t>(offset_)), "read ", path);
  buffer_.resize(kept + count);
  offset_ += count;
  return count > 0;
}

Reader::Reader(const std::string& log_folder, proto::AuditRequest request)
    : request_(std::move(request)), since_(time_text(request_.since_unix_ns())) {
  for (const std::string& tenant : list_tenants(log_folder)) {
    if (request_.tenant().empty() || request_.tenant() == tenant) {
      searching_.push_back({.tenant = tenant, .lines = LineCursor(cat(log_folder, "/", tenant))});
    }
  }
}

bool Reader::read_some(proto::AuditRecords& records) {
  constexpr size_t most_searched_bytes = 4 * mib, most_found_bytes = 256 * kib;
  for (size_t searched = 0, found = 0; searched < most_searched_bytes && found < most_found_bytes;) {
    if (searching_.empty()) {
      if (found_.empty()) return false;
      Source& earliest = searching_.emplace_back(std::move(found_.extract(found_.begin()).mapped()));
      found += earliest.line.size();
      records.add_lines(std::move(earliest.line));
    }
    Source& source = searching_.front();
    if (const auto line = source.lines.next()) {
      searched += line->size() + 1;
      if (!consider(source, *line)) continue;
      std::string time = source.time;
      found_.emplace(std::move(time), std::move(source));
    }
    searching_.pop_front();
  }
  return true;
}

bool Reader::consider(Source& source, std::string_view line) const {
  // Parsing takes most of the time.
  if (line.find(request_.sandbox()) == std::string_view::npos) return false;
  boost::json::error_code error;
  boost::json::monotonic_resource memory;
  const boost::json::value parsed = boost::json::parse(line, error, &memory);
  const bool whole = parsed.is_object() && text_in(parsed.get_object(), "time") &&
                     std::ranges::all_of(line, [](char c) { return c >= ' ' && c <= '~'; });
  if (!whole) {
    std::string notice;
    append_line(notice, 0, make_record(source.tenant, "lost", {{"records", 1}, {"reason", "its line is damaged"}}));
    notice.pop_back();
    if (!matches(boost::json::parse(notice).get_object())) return false;
    source.line = std::move(notice);
    return true;
  }
  if (!matches(parsed.get_object())) return false;
  source.time = text_in(parsed.get_object(), "time").value_or("");
  source.line = line;
  return true;
}

bool Reader::matches(const Fields& record) const {
  const auto has_label = [&](const auto& label) {
    const boost::json::value* labels = record.if_contains("labels");
    return labels != nullptr && labels->is_object() && text_in(labels->get_object(), label.first) == label.second;
  };
  const auto& wanted = request_.kinds();
  return text_in(record, "time") >= since_ && text_in(record, "sandbox").value_or("").starts_with(request_.sandbox()) &&
         (wanted.empty() || std::find(wanted.begin(), wanted.end(), text_in(record, "kind")) != wanted.end()) &&
         std::all_of(request_.labels().begin(), request_.labels().end(), has_label);
}

}  // namespace forkd::audit
