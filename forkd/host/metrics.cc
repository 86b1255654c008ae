#include "forkd/host/metrics.h"

#include <fmt/format.h>

#include "base/file.h"
#include "base/proc_fields.h"
#include "base/text.h"
#include "snapshot/store/snapshot_name.h"

namespace forkd::daemon {
namespace {

// No label's value needs escaping: each is a name of ours, or a snapshot's.
class Exposition {
 public:
  void family(std::string_view name, std::string_view type, std::string_view help) {
    name_ = cat("forkd_", name);
    text_ += fmt::format("# HELP {0} {1}\n# TYPE {0} {2}\n", name_, help, type);
  }
  template <typename Number>
  void sample(std::string_view suffix_and_labels, Number value) {
    text_ += fmt::format("{}{} {}\n", name_, suffix_and_labels, value);
  }
  void single(std::string_view name, std::string_view help, uint64_t value) {
    family(name, name.ends_with("_total") ? "counter" : "gauge", help);
    sample("", value);
  }
  void labelled(std::string_view name, std::string_view help, std::string_view label,
                const std::map<std::string, uint64_t>& values) {
    family(name, name.ends_with("_total") ? "counter" : "gauge", help);
    for (const auto& [key, value] : values) sample(fmt::format("{{{}=\"{}\"}}", label, key), value);
  }
  std::string text() && { return std::move(text_); }

 private:
  std::string name_;
  std::string text_;
};

}  // namespace

void Metrics::note_creation(proto::Sandbox::Tier tier, std::chrono::duration<double> took) {
  const std::scoped_lock lock(mutex_);
  Histogram& histogram = creations_[tier];
  for (size_t i = 0; i < bounds_seconds.size(); ++i) histogram.at_most[i] += took.count() <= bounds_seconds[i] ? 1 : 0;
  ++histogram.count;
  histogram.sum_seconds += took.count();
}

void Metrics::note_pool_request(bool hit) {
  const std::scoped_lock lock(mutex_);
  ++(hit ? pool_hits_ : pool_misses_);
}

void Metrics::note_refusal(const std::string& resource) {
  const std::scoped_lock lock(mutex_);
  ++refusals_[resource];
}

void Metrics::note_event(proto::Event::Kind kind, proto::Sandbox::Cause cause) {
  const std::scoped_lock lock(mutex_);
  if (kind == proto::Event::ENDED) ++ends_[lower_case(proto::Sandbox::Cause_Name(cause))];
  if (kind == proto::Event::PAUSED) ++pauses_[lower_case(proto::Sandbox::Cause_Name(cause))];
}

std::string Metrics::render(const proto::Status& status, size_t running, const proto::PoolList& pools,
                            const snapshot::PageServerStatistics& pages) const {
  const uint64_t peak_bytes = proc_field(read_file("/proc/self/status"), "VmHWM") * kib;
  const std::scoped_lock lock(mutex_);
  Exposition out;
  out.family("create_seconds", "histogram",
             "From reading a request to the guest's answer, any wait for room included.");
  for (const auto& [tier, histogram] : creations_) {
    const std::string label = cat("tier=\"", lower_case(proto::Sandbox::Tier_Name(tier)), "\"");
    for (size_t i = 0; i < bounds_seconds.size(); ++i) {
      out.sample(fmt::format("_bucket{{{},le=\"{}\"}}", label, bounds_seconds[i]), histogram.at_most[i]);
    }
    out.sample(cat("_bucket{", label, ",le=\"+Inf\"}"), histogram.count);
    out.sample(cat("_sum{", label, "}"), histogram.sum_seconds);
    out.sample(cat("_count{", label, "}"), histogram.count);
  }
  out.labelled("pool_requests_total", "Requests for snapshots that have a pool.", "result",
               {{"hit", pool_hits_}, {"miss", pool_misses_}});
  std::map<std::string, uint64_t> parked, targets;
  uint64_t automatic_pools = 0;
  for (const auto& pool : pools.pools()) {
    // Only an administrator's choice makes a new series. Tenants can make up names without end.
    const bool is_tenants = pool.automatic() && !snapshot::owner_of(pool.snapshot()).empty();
    const std::string label = is_tenants ? "other" : pool.snapshot();
    parked[label] += pool.parked();
    targets[label] += pool.target();
    automatic_pools += pool.automatic() ? 1 : 0;
  }
  out.labelled("pool_parked", "VMs in each warm pool.", "snapshot", parked);
  out.labelled("pool_target", "The size that each pool's demand calls for.", "snapshot", targets);
  out.single("automatic_pools", "Pools that the daemon has made for snapshots in demand.", automatic_pools);
  out.single("automatic_parked", "VMs in those pools.", status.automatic_parked());
  out.labelled("refusals_total", "Requests that admission control refused.", "resource", refusals_);
  out.labelled("sandbox_ends_total", "Sandboxes that ended.", "cause", ends_);
  out.labelled("sandbox_pauses_total", "Sandboxes that were paused.", "cause", pauses_);
  out.labelled("sandboxes", "Sandboxes that exist.", "state",
               {{"running", running}, {"paused", status.sandboxes() - running}});
  out.single("sandbox_limit", "How many sandboxes can run at once.", status.max_sandboxes());
  out.single("queued_requests", "Requests that wait for room.", status.queued());
  out.single("shells", "Empty VMs that are ready.", status.shells());
  out.single("private_memory_bytes", "Of all VMs, parked ones included.", status.private_memory_bytes());
  out.single("daemon_peak_memory_bytes", "The most that the daemon has had resident.", peak_bytes);
  out.single("shared_memory_bytes", "In the caches of snapshots.", pages.cache_bytes);
  out.single("headroom_bytes", "Memory for more sandboxes, after all reserves.", status.headroom_bytes());
  out.single("available_disk_bytes", "Where the state folder is.", status.available_disk_bytes());
  out.single("stop_needs_bytes", "The most disk that pausing all sandboxes could take.", status.stop_needs_bytes());
  out.single("stop_lacks_bytes", "How much of that is not free.", status.stop_lacks_bytes());
  out.single("page_faults_total", "Faults of guests that the page server served.", pages.faults);
  out.single("page_reads_total", "Reads that the page server started.", pages.reads);
  out.single("page_read_bytes_total", "Stored bytes that the page server read.", pages.bytes_read);
  return std::move(out).text();
}

}  // namespace forkd::daemon
