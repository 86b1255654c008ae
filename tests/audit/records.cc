#include "tests/audit/records.h"

#include <boost/json/parse.hpp>
#include <boost/json/serialize.hpp>

#include "client/audit.h"

namespace forkd::test {

AuditRecord::AuditRecord(const std::string& line) : fields_(boost::json::parse(line).as_object()) {}

std::string AuditRecord::operator[](std::string_view key) const {
  const boost::json::value* value = fields_.if_contains(key);
  if (value == nullptr) return "";
  return value->is_string() ? std::string(value->get_string()) : boost::json::serialize(*value);
}

AuditRecords audit_records(client::Client& client, const proto::AuditRequest& request) {
  AuditRecords records;
  client::read_audit_log(client.connection(), request, [&](const std::string& line) { records.emplace_back(line); });
  return records;
}

AuditRecords audit_records(client::Client& client, const std::string& sandbox, const std::string& kind) {
  proto::AuditRequest request;
  request.set_sandbox(sandbox);
  if (!kind.empty()) request.add_kinds(kind);
  return audit_records(client, request);
}

std::string column(const AuditRecords& records, std::string_view key) {
  std::string text;
  for (const AuditRecord& record : records) text += (&record == records.data() ? "" : " ") + record[key];
  return text;
}

}  // namespace forkd::test
