#include "pool/admission.h"

#include <algorithm>

#include "base/units.h"

namespace forkd::pool {
namespace {

using namespace std::chrono_literals;

constexpr auto burst_time = 1s;

Refusal make_refusal(const char* resource, const std::string& reason, std::chrono::milliseconds retry_after) {
  const std::string advice =
      retry_after == 0ms ? "this request can never fit" : cat("try again in ", retry_after.count(), " ms");
  return {resource, cat("no room (", resource, "): ", reason, "; ", advice), retry_after};
}

// The time that the quota takes to earn so many creations.
Admission::TimePoint::duration rate_cost(const Quota& quota, uint32_t creations) {
  const std::chrono::duration<double> cost(quota.creations_per_second ? creations / *quota.creations_per_second : 0);
  return std::chrono::floor<Admission::TimePoint::duration>(cost);
}

Admission::TimePoint next_creation_at(const Quota& quota, Admission::TimePoint paid_at) {
  return std::min(paid_at, paid_at - burst_time + rate_cost(quota, 1));
}

Holding operator+(Holding left, const Holding& right) {
  return left += right;
}

}  // namespace

enum class Admission::Resource : uint8_t {
  tenant_sandboxes,
  tenant_memory,
  tenant_disk,
  tenant_rate,
  sandboxes,
  descriptors,
  vcpus,
  memory_overcommit,
  memory,
  memory_pressure,
  disk,
  queue,
};

Refusal host_disk_refusal(uint64_t reserve_bytes) {
  return make_refusal("disk", cat("the host has less than ", format_size(reserve_bytes), " of disk left"), 5s);
}

Refusal tenant_disk_refusal(uint64_t quota_bytes, uint64_t used_bytes) {
  return make_refusal("tenant_disk",
                      cat("the quota is ", format_size(quota_bytes), ", and you would use ", format_size(used_bytes)),
                      5s);
}

Holding& Holding::operator+=(const Holding& other) {
  sandboxes += other.sandboxes;
  running += other.running;
  vcpus += other.vcpus;
  memory_bytes += other.memory_bytes;
  return *this;
}

Holding& Holding::operator-=(const Holding& other) {
  sandboxes -= other.sandboxes;
  running -= other.running;
  vcpus -= other.vcpus;
  memory_bytes -= other.memory_bytes;
  return *this;
}

void Admission::observe(const HostReading& reading) {
  capacity_.reading = reading;
  promised_.clear();
}

// Until the next reading shows them, different tenants' caches add up. One tenant's burst is taken to be for one cache.
uint64_t Admission::more_cache_bytes(const Account& account, const Request& request) const {
  const auto promised = promised_.find(&account);
  return request.cache_bytes - (promised == promised_.end() ? 0 : std::min(promised->second, request.cache_bytes));
}

bool Admission::lacks_memory(const std::string& tenant, const Quota& quota, const Request& request, TimePoint now) {
  Account& account = accounts_[tenant];
  account.quota = quota;
  return lack(account, request, now) == Resource::memory;
}

void Admission::submit(const std::string& tenant, const Quota& quota, const Request& request) {
  Account& account = accounts_[tenant];
  account.quota = quota;
  if (account.waiting.empty()) in_line_.push_back(&account);
  // An older request can come a moment later, by way of another loop.
  auto place = account.waiting.end();
  while (place != account.waiting.begin() && std::prev(place)->id > request.id) --place;
  account.waiting.insert(place, request);
  ++queued_;
}

void Admission::withdraw(const std::string& tenant, uint64_t id) {
  queued_ -= accounts_[tenant].waiting.remove_if([&](const Request& request) { return request.id == id; });
  drop_empty_lines();
}

void Admission::drop_empty_lines() {
  std::erase_if(in_line_, [](const Account* account) { return account->waiting.empty(); });
}

void Admission::take(const std::string& tenant, const Holding& holding) {
  accounts_[tenant].held += holding;
  held_ += holding;
}

void Admission::release(const std::string& tenant, const Holding& holding) {
  accounts_[tenant].held -= holding;
  held_ -= holding;
}

std::optional<Admission::Resource> Admission::lack_of_count(const Capacity& capacity, const Quota& quota,
                                                            const Holding& tenants, const Holding& hosts) {
  const HostLimits& limits = capacity.limits;
  if (quota.sandboxes && tenants.sandboxes > *quota.sandboxes) return Resource::tenant_sandboxes;
  if (quota.memory_bytes && tenants.memory_bytes > *quota.memory_bytes) return Resource::tenant_memory;
  if (hosts.running > limits.sandboxes) return Resource::sandboxes;
  if (hosts.vcpus > limits.vcpu_overcommit * capacity.reading.cpus) return Resource::vcpus;
  if (static_cast<double>(hosts.memory_bytes) >
      limits.memory_overcommit * static_cast<double>(capacity.usable_bytes())) {
    return Resource::memory_overcommit;
  }
  return std::nullopt;
}

std::optional<Admission::Resource> Admission::lack_on_empty_host(const Account& account, const Request& request) const {
  return lack_of_count(capacity_, account.quota, request.wanted, request.wanted);
}

std::optional<Admission::Resource> Admission::lack(const Account& account, const Request& request,
                                                   TimePoint now) const {
  const Holding hosts = held_ + request.wanted;
  Holding tenants = account.held + request.wanted;
  // A resume adds no sandbox, and may be the way to get under a quota or to free some disk.
  const bool creates = request.wanted.sandboxes > 0;
  if (!creates) tenants.sandboxes = 0;
  if (const auto counted = lack_of_count(capacity_, account.quota, tenants, hosts)) return counted;
  if (creates && account.disk_bytes >= account.quota.disk_bytes.value_or(UINT64_MAX)) return Resource::tenant_disk;
  if (creates && next_creation_at(account.quota, account.rate_paid_at) > now) return Resource::tenant_rate;
  if (std::cmp_less(capacity_.headroom_bytes(hosts.memory_bytes), more_cache_bytes(account, request))) {
    return Resource::memory;
  }
  if (capacity_.under_pressure()) return Resource::memory_pressure;
  if (capacity_.reading.lacks_descriptors) return Resource::descriptors;
  if (creates && capacity_.reading.available_disk_bytes < capacity_.disk_reserve_bytes()) return Resource::disk;
  return std::nullopt;
}

void Admission::grant_what_fits(TimePoint now, std::vector<Decision>& decisions) {
  // A grant never makes room, so a request that was passed over needs no second look.
  struct Line {
    Account* account;
    std::list<Request>::iterator next;
  };
  std::vector<Line> lines;
  for (Account* account : in_line_) lines.push_back({account, account->waiting.begin()});
  while (!lines.empty()) {
    const auto line = std::ranges::min_element(
        lines, {}, [](const Line& each) { return std::pair(each.account->held.memory_bytes, each.next->id); });
    Account& account = *line->account;
    const auto request = line->next++;
    if (line->next == account.waiting.end()) lines.erase(line);
    if (lack(account, *request, now)) continue;

    const uint64_t cache_bytes = more_cache_bytes(account, *request);
    if (cache_bytes > 0) promised_[&account] += cache_bytes;
    capacity_.reading.promised_bytes += cache_bytes;
    account.held += request->wanted;
    held_ += request->wanted;
    account.rate_paid_at = std::max(account.rate_paid_at, now) + rate_cost(account.quota, request->wanted.sandboxes);
    decisions.push_back({.id = request->id});
    account.waiting.erase(request);
    --queued_;
  }
}

std::vector<Admission::Decision> Admission::decide(TimePoint now) {
  std::vector<Decision> decisions;
  if (queued_ == 0) return decisions;
  grant_what_fits(now, decisions);

  for (Account* each : in_line_) {
    Account& account = *each;
    queued_ -= account.waiting.remove_if([&](const Request& request) {
      const auto for_good = lack_on_empty_host(account, request);
      if (!for_good && request.deadline > now) return false;
      const Resource resource = for_good ? *for_good : lack(account, request, now).value();
      decisions.push_back({request.id, refusal(resource, account, for_good.has_value(), now)});
      return true;
    });
  }
  drop_empty_lines();
  for (; queued_ > capacity_.limits.queue; --queued_) {
    Account& longest = **std::ranges::max_element(
        in_line_, {}, [](const Account* each) { return std::pair(each->waiting.size(), each->waiting.back().id); });
    decisions.push_back({longest.waiting.back().id, refusal(Resource::queue, longest, false, now)});
    longest.waiting.pop_back();
    drop_empty_lines();
  }
  return decisions;
}

Refusal Admission::refusal(Resource resource, const Account& account, bool for_good, TimePoint now) const {
  const HostLimits& limits = capacity_.limits;
  const Quota& quota = account.quota;
  const auto refuse = [&](const char* name, const std::string& reason, std::chrono::milliseconds pause = 1s) {
    return make_refusal(name, reason, for_good ? 0ms : pause);
  };
  switch (resource) {
    case Resource::tenant_sandboxes:
      return refuse("tenant_sandboxes",
                    cat("the quota is ", *quota.sandboxes, " sandboxes, and you have ", account.held.sandboxes));
    case Resource::tenant_memory:
      return refuse("tenant_memory", cat("the quota is ", format_size(*quota.memory_bytes), ", and your guests have ",
                                         format_size(account.held.memory_bytes)));
    case Resource::tenant_disk:
      return tenant_disk_refusal(*quota.disk_bytes, account.disk_bytes);
    case Resource::tenant_rate:
      return refuse("tenant_rate", "you create sandboxes faster than your quota allows",
                    std::chrono::ceil<std::chrono::milliseconds>(next_creation_at(quota, account.rate_paid_at) - now));
    case Resource::sandboxes:
      return refuse("sandboxes", cat("the host runs at most ", limits.sandboxes, " sandboxes"));
    case Resource::descriptors:
      return refuse("sandboxes", "the daemon is near its limit on open files");
    case Resource::vcpus:
      return refuse("vcpus", "the host's CPUs are as far overcommitted as it allows");
    case Resource::memory_overcommit:
      return refuse("memory_overcommit", "the host's memory is as far overcommitted as it allows");
    case Resource::memory:
      return refuse("memory", "the host's memory is in use, or reserved for the sandboxes that it runs");
    case Resource::memory_pressure:
      return refuse("memory_pressure", "the host is stalling for memory", 5s);
    case Resource::disk:
      return host_disk_refusal(capacity_.disk_reserve_bytes());
    case Resource::queue:
      break;
  }
  return refuse("queue", cat(limits.queue, " requests are waiting already"));
}

}  // namespace forkd::pool
