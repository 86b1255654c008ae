#pragma once

#include <array>
#include <chrono>
#include <map>
#include <mutex>
#include <string>

#include "proto/api.pb.h"
#include "snapshot/store/page_server_options.h"

namespace forkd::daemon {

// What the daemon has counted since it started. Any thread may use it.
class Metrics {
 public:
  void note_creation(proto::Sandbox::Tier tier, std::chrono::duration<double> took);
  void note_pool_request(bool hit);
  void note_refusal(const std::string& resource);
  void note_event(proto::Event::Kind kind, proto::Sandbox::Cause cause);

  // In Prometheus's text format. It reads /proc.
  std::string render(const proto::Status& status, size_t running, const proto::PoolList& pools,
                     const snapshot::PageServerStatistics& pages) const;

 private:
  static constexpr std::array bounds_seconds{0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.5, 2.5, 10.0};
  struct Histogram {
    std::array<uint64_t, bounds_seconds.size()> at_most{};
    uint64_t count = 0;
    double sum_seconds = 0;
  };

  mutable std::mutex mutex_;
  std::map<proto::Sandbox::Tier, Histogram> creations_{
      {proto::Sandbox::CLAIM, {}}, {proto::Sandbox::FORK, {}}, {proto::Sandbox::SCRATCH, {}}};
  uint64_t pool_hits_ = 0;
  uint64_t pool_misses_ = 0;
  std::map<std::string, uint64_t> refusals_;
  std::map<std::string, uint64_t> ends_;
  std::map<std::string, uint64_t> pauses_;
};

}  // namespace forkd::daemon
