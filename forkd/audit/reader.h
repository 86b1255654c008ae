#pragma once

#include <boost/json/value.hpp>
#include <deque>
#include <map>
#include <optional>
#include <string>

#include "proto/audit.pb.h"

namespace forkd::audit {

// The whole lines of one tenant's files, oldest first. It holds no descriptor between calls.
class LineCursor {
 public:
  explicit LineCursor(const std::string& tenant_folder);
  // Valid until the next call.
  std::optional<std::string_view> next();

 private:
  bool read_more();

  std::deque<std::string> segments_;
  uint64_t offset_ = 0;
  std::string buffer_;
  size_t consumed_ = 0;
};

// Finds the records that a request asks for, in the order of their times. It waits for the disk.
class Reader {
 public:
  // Without a tenant in the request, it reads everyone's.
  Reader(const std::string& log_folder, proto::AuditRequest request);

  // Does a bounded amount of work, and so may add nothing. False once there is no more.
  bool read_some(proto::AuditRecords& records);

 private:
  struct Source {
    std::string tenant;
    LineCursor lines;
    std::string time;  // Of the latest line that matched.
    std::string line;
  };

  // Whether the line matches. If so it becomes the source's.
  bool consider(Source& source, std::string_view line) const;
  bool matches(const boost::json::object& record) const;

  proto::AuditRequest request_;
  std::string since_;
  std::deque<Source> searching_;
  std::multimap<std::string, Source> found_;  // By the time of the line that each has ready.
};

}  // namespace forkd::audit
