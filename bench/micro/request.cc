// What the daemon does for each request.
#include <benchmark/benchmark.h>

#include "base/frame.h"
#include "base/text.h"
#include "base/units.h"
#include "forkd/allowlist/policy.h"
#include "forkd/audit/record.h"
#include "pool/admission.h"
#include "proto/api.pb.h"

namespace forkd::bench {
namespace {

void decode_create_request(benchmark::State& state) {
  proto::Request sent;
  sent.set_id(1);
  sent.mutable_create()->set_snapshot("python:latest");
  sent.mutable_create()->mutable_options()->add_allow("*.example.org:443");
  std::string bytes;
  append_frame(bytes, sent.SerializeAsString());
  FrameDecoder decoder;
  while (state.KeepRunning()) {
    decoder.commit(bytes.copy(decoder.space().data(), bytes.size()));
    const std::string_view frame = decoder.next().value_or("");
    proto::Request request;
    if (!request.ParseFromArray(frame.data(), static_cast<int>(frame.size()))) state.SkipWithError("malformed");
  }
}
BENCHMARK(decode_create_request);

// The argument is the number of tenants that hold sandboxes.
void admit_one(benchmark::State& state) {
  constexpr pool::Holding one{1, 1, 1, 256 * mib};
  constexpr uint64_t plenty = 1024 * gib;
  pool::Admission admission({});
  admission.observe({.cpus = 64,
                     .memory_bytes = plenty,
                     .available_memory_bytes = plenty,
                     .disk_bytes = plenty,
                     .available_disk_bytes = plenty});
  for (int64_t tenant = 0; tenant < state.range(0); ++tenant) admission.take(cat("tenant-", tenant), one);
  const std::string tenant = "tenant-0";
  const auto now = std::chrono::steady_clock::now();
  for (uint64_t id = 1; state.KeepRunning(); ++id) {
    admission.submit(tenant, {}, {.id = id, .wanted = one, .deadline = now});
    if (admission.decide(now).at(0).refusal) state.SkipWithError("refused");
    admission.release(tenant, one);
  }
}
BENCHMARK(admit_one)->Arg(1)->Arg(1000);

// The argument is the number of rules, of which the last matches.
void judge_destination(benchmark::State& state) {
  network::Policy policy;
  for (int64_t rule = state.range(0); rule > 0; --rule) {
    policy.allowed.push_back(network::Rule::parse(cat("*.site-", rule, ".example:443")));
  }
  while (state.KeepRunning()) {
    const auto destination = network::Destination::parse("Files.Site-1.example.", 443);
    if (!destination || judge(policy, *destination) != network::Verdict::allowed) state.SkipWithError("denied");
  }
}
BENCHMARK(judge_destination)->Arg(1)->Arg(256);

void format_audit_record(benchmark::State& state) {
  while (state.KeepRunning()) {
    const audit::Fields fields{
        {"sandbox", "3f2a9c0d1e4b5a67"}, {"snapshot", "python:latest"}, {"tier", "fork"}, {"memory_bytes", 512 * mib}};
    benchmark::DoNotOptimize(audit::make_record("tenant", "created", fields));
  }
}
BENCHMARK(format_audit_record);

}  // namespace
}  // namespace forkd::bench
