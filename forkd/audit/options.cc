#include "forkd/audit/options.h"

#include <boost/json/array.hpp>

#include "base/text.h"

namespace forkd::audit {
namespace {

boost::json::array list_of(const google::protobuf::RepeatedPtrField<std::string>& texts) {
  boost::json::array list(texts.begin(), texts.end());
  return list;
}

}  // namespace

void add_terms(Fields& fields, const proto::Sandbox& about, const proto::SandboxOptions& options) {
  fields["allow"] = list_of(options.allow());
  if (const uint64_t expiry = about.expires_unix_ns(); expiry != 0) fields["expires"] = time_text(expiry);
  if (const uint32_t limit = options.cpu_millis(); limit != 0) fields["cpu_millis"] = limit;
}

Fields describe_creation(const proto::Sandbox& about, const proto::SandboxOptions& options) {
  Fields fields{{"snapshot", about.snapshot()},
                {"snapshot_id", about.snapshot_id()},
                {"tier", lower_case(proto::Sandbox::Tier_Name(about.tier()))},
                {"vcpus", about.vcpus()},
                {"memory_bytes", about.memory_bytes()},
                {"disk_bytes", about.disk_bytes()}};
  if (!about.branched_from().empty()) fields["branched_from"] = about.branched_from();
  if (about.disk_quota_bytes() != 0) fields["disk_quota_bytes"] = about.disk_quota_bytes();
  if (!about.writable().empty()) fields["writable"] = list_of(about.writable());
  if (!about.hide().empty()) fields["hide"] = list_of(about.hide());
  if (about.public_ports()) fields["public_ports"] = true;
  add_terms(fields, about, options);
  return fields;
}

}  // namespace forkd::audit
