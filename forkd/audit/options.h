#pragma once

#include "forkd/audit/record.h"
#include "proto/api.pb.h"

// How records show what a sandbox was asked to be. The labels are in every record.
namespace forkd::audit {

Fields describe_creation(const proto::Sandbox& about, const proto::SandboxOptions& options);
// Adds what an update can change.
void add_terms(Fields& fields, const proto::Sandbox& about, const proto::SandboxOptions& options);

}  // namespace forkd::audit
