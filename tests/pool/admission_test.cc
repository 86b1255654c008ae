#include "pool/admission.h"

#include <catch2/catch.hpp>
#include <random>

#include "base/units.h"

namespace forkd::pool {
namespace {

using namespace std::chrono_literals;

constexpr HostReading idle_host{.cpus = 2,
                                .memory_bytes = 16 * gib,
                                .available_memory_bytes = 16 * gib,
                                .disk_bytes = 100 * gib,
                                .available_disk_bytes = 100 * gib};
constexpr Admission::TimePoint start_of_test{1h};

Holding guests(uint32_t count, uint64_t bytes = 256 * mib) {
  return {count, count, count, count * bytes};
}

// Drives an Admission at random, and keeps books of its own to check it against.
class Simulation {
 public:
  explicit Simulation(uint32_t seed)
      : random_(seed),
        limits_{.memory_overcommit = 0.1 * (1 + below(8)),
                .vcpu_overcommit = 2.0 + below(16),
                .sandboxes = 1 + below(20),
                .queue = below(12)},
        admission_(limits_) {
    admission_.observe(idle_host);
    for (const char* name : {"a", "b", "c"}) {
      Quota& quota = quotas_[name];
      if (below(2) == 0) quota.sandboxes = below(8);
      if (below(2) == 0) quota.memory_bytes = 256 * mib * below(12);
      if (below(3) == 0) quota.creations_per_second = 1 + below(10);
    }
  }

  void step() {
    now_ += below(100) * 1ms;
    const uint32_t action = below(10);
    if (action < 5) {
      const auto& [tenant, quota] = *any_of(quotas_);
      const Admission::Request request{++last_id_, guests(1 + below(3), (128 * mib) << below(3)), 0,
                                       now_ + below(3) * 1s};
      waiting_[request.id] = {tenant, request};
      admission_.submit(tenant, quota, request);
    } else if (action < 8 && !granted_.empty()) {
      const Entry entry = granted_.extract(any_of(granted_)).mapped();
      admission_.release(entry.tenant, entry.request.wanted);
    } else if (action == 8 && !waiting_.empty()) {
      const Entry entry = waiting_.extract(any_of(waiting_)).mapped();
      admission_.withdraw(entry.tenant, entry.request.id);
    }
    for (const auto& decision : admission_.decide(now_)) note(decision);

    REQUIRE(admission_.queued() == waiting_.size());
    REQUIRE(waiting_.size() <= limits_.queue);
    REQUIRE(admission_.held() == held_by(""));
    for (const auto& [id, entry] : waiting_) {
      REQUIRE(entry.request.deadline > now_);
      REQUIRE((!fits_now(entry) || quotas_[entry.tenant].creations_per_second));
    }
  }

 private:
  struct Entry {
    std::string tenant;
    Admission::Request request;
  };

  uint32_t below(size_t bound) { return random_() % bound; }
  template <typename Map>
  typename Map::iterator any_of(Map& map) {
    return std::next(map.begin(), below(map.size()));
  }

  // Of all tenants, if none is named.
  Holding held_by(const std::string& tenant) const {
    Holding sum;
    for (const auto& [id, entry] : granted_) {
      if (tenant.empty() || entry.tenant == tenant) sum += entry.request.wanted;
    }
    return sum;
  }

  bool fits(const Entry& entry, Holding own, Holding all) const {
    const Quota& quota = quotas_.at(entry.tenant);
    own += entry.request.wanted;
    all += entry.request.wanted;
    return own.sandboxes <= quota.sandboxes.value_or(UINT32_MAX) &&
           own.memory_bytes <= quota.memory_bytes.value_or(UINT64_MAX) && all.running <= limits_.sandboxes &&
           all.vcpus <= limits_.vcpu_overcommit * idle_host.cpus &&
           static_cast<double>(all.memory_bytes) <=
               limits_.memory_overcommit * static_cast<double>(admission_.capacity().usable_bytes());
  }
  bool fits_now(const Entry& entry) const { return fits(entry, held_by(entry.tenant), held_by("")); }

  void note(const Admission::Decision& decision) {
    REQUIRE(waiting_.contains(decision.id));
    const Entry entry = waiting_.extract(decision.id).mapped();
    if (!decision.refusal) {
      REQUIRE(fits_now(entry));
      granted_[decision.id] = entry;
      return;
    }
    const bool for_good = decision.refusal->retry_after() == 0ms;
    REQUIRE(for_good == !fits(entry, {}, {}));
    REQUIRE((for_good || entry.request.deadline <= now_ || decision.refusal->resource() == "queue"));
    REQUIRE((!fits_now(entry) || quotas_[entry.tenant].creations_per_second));
  }

  std::mt19937 random_;
  HostLimits limits_;
  Admission admission_;
  std::map<std::string, Quota> quotas_;
  std::map<uint64_t, Entry> waiting_;
  std::map<uint64_t, Entry> granted_;
  Admission::TimePoint now_ = start_of_test;
  uint64_t last_id_ = 0;
};

}  // namespace

TEST_CASE("Each request is decided once, within all limits, and never waits while it fits") {
  for (uint32_t seed = 0; seed < 200; ++seed) {
    CAPTURE(seed);
    Simulation simulation(seed);
    for (int step = 0; step < 300; ++step) simulation.step();
  }
}

TEST_CASE("A tenant that asks without pause gets its rate, and a second's worth more") {
  for (uint32_t seed = 0; seed < 30; ++seed) {
    CAPTURE(seed);
    std::mt19937 random(seed);
    const auto rate = static_cast<double>(1 + random() % 40);
    Admission admission({});
    admission.observe(idle_host);
    uint64_t id = 0;
    double granted = 0;
    for (auto now = start_of_test; now < start_of_test + 10s; now += (1 + random() % 9) * 1ms) {
      admission.submit("a", {.creations_per_second = rate}, {++id, guests(1), 0, now});
      if (admission.decide(now).at(0).refusal) continue;
      ++granted;
      admission.release("a", guests(1));
    }
    CHECK(granted >= 10 * rate);
    CHECK(granted <= 11 * rate + 1);
  }
}

TEST_CASE("Caches that have yet to load add up across tenants, but not within one tenant's burst") {
  Admission admission({});
  admission.observe(idle_host);
  uint64_t last_id = 0;
  const auto admits = [&](const std::string& tenant) {
    admission.submit(tenant, {}, {++last_id, guests(1), 6 * gib, start_of_test});
    return !admission.decide(start_of_test).at(0).refusal;
  };
  CHECK(admits("a"));
  CHECK(admits("b"));
  CHECK_FALSE(admits("c"));
  CHECK(admits("a"));

  HostReading loading = idle_host;
  loading.promised_bytes = 12 * gib;
  admission.observe(loading);
  CHECK_FALSE(admits("c"));
  admission.observe(idle_host);
  CHECK(admits("c"));
}

TEST_CASE("Among tenants that wait alike, a full queue drops the latest to come") {
  Admission admission({.sandboxes = 1, .queue = 2});
  admission.observe(idle_host);
  admission.take("holder", guests(1));
  uint64_t id = 0;
  for (const char* tenant : {"a", "c", "b"}) admission.submit(tenant, {}, {++id, guests(1), 0, start_of_test + 1h});
  const auto decisions = admission.decide(start_of_test);
  REQUIRE(decisions.size() == 1);
  CHECK(decisions[0].id == id);
  CHECK(admission.queued() == 2);
}

TEST_CASE("The first room that comes free goes to the quiet tenant, however long the flood") {
  for (uint32_t seed = 0; seed < 100; ++seed) {
    CAPTURE(seed);
    std::mt19937 random(seed);
    const auto up_to = [&](uint32_t most) { return static_cast<uint32_t>(1 + random() % most); };
    const HostLimits limits{.sandboxes = 1 + up_to(10), .queue = 1 + up_to(10)};
    Admission admission(limits);
    admission.observe(idle_host);
    admission.take("flooder", guests(limits.sandboxes));
    const uint64_t quiet = up_to(50);
    for (uint64_t id = 1; id <= 60; ++id) {
      admission.submit(id == quiet ? "quiet" : "flooder", {}, {id, guests(1), 0, start_of_test + 1h});
      for (const auto& decision : admission.decide(start_of_test)) REQUIRE(decision.id != quiet);
    }
    admission.release("flooder", guests(1));
    const auto decisions = admission.decide(start_of_test);
    REQUIRE(decisions.size() == 1);
    CHECK(decisions[0].id == quiet);
    CHECK_FALSE(decisions[0].refusal.has_value());
  }
}

TEST_CASE("A full queue drops the newest request, also if an older one is submitted after it") {
  Admission admission({.sandboxes = 1, .queue = 1});
  admission.observe(
      {.memory_bytes = 64 * gib, .available_memory_bytes = 64 * gib, .disk_bytes = gib, .available_disk_bytes = gib});
  const Holding one{1, 1, 1, mib};
  admission.take("acme", one);
  const Admission::TimePoint now, much_later = now + std::chrono::hours(1);
  for (const uint64_t id : {2, 1}) admission.submit("acme", {}, {.id = id, .wanted = one, .deadline = much_later});
  const std::vector<Admission::Decision> decisions = admission.decide(now);
  REQUIRE(decisions.size() == 1);
  CHECK(decisions.front().id == 2);
}

}  // namespace forkd::pool
