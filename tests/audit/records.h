#pragma once

#include <boost/json/object.hpp>
#include <string>
#include <vector>

#include "client/client.h"

namespace forkd::test {

// A line of the audit log.
class AuditRecord {
 public:
  explicit AuditRecord(const std::string& line);

  // A string as it is, any other value as JSON, and nothing for a field that is missing.
  std::string operator[](std::string_view key) const;
  uint64_t number(std::string_view key) const { return std::stoull((*this)[key]); }

 private:
  boost::json::object fields_;
};
using AuditRecords = std::vector<AuditRecord>;

AuditRecords audit_records(client::Client& client, const proto::AuditRequest& request = {});
AuditRecords audit_records(client::Client& client, const std::string& sandbox, const std::string& kind = "");

// One field of each record, with spaces between.
std::string column(const AuditRecords& records, std::string_view key);

}  // namespace forkd::test
