#include "bench/plan/trial.h"

#include <algorithm>
#include <cmath>
#include <random>
#include <thread>

#include "base/locked.h"
#include "bench/plan/crowd.h"
#include "bench/plan/memory_meter.h"
#include "bench/plan/ramp.h"

namespace forkd::bench::plan {
namespace {

// How often the host, the clock and the signals get a look when nothing else happens.
constexpr std::chrono::milliseconds look_interval{50};

// Asks the guard on a thread of its own, since the daemon's answer can take longer than an arrival may wait.
class Watch {
 public:
  explicit Watch(const Site& site)
      : thread_([this, &site, client = site.connect()](const std::stop_token& stop) mutable {
          try {
            for (; !stop.stop_requested(); std::this_thread::sleep_for(look_interval)) {
              if (auto danger = site.find_danger(client)) seen_.lock()->danger = std::move(danger);
            }
          } catch (const std::exception&) {
            seen_.lock()->error = std::current_exception();
          }
        }) {}

  std::optional<Limit> danger() {
    const auto seen = seen_.lock();
    if (seen->error) std::rethrow_exception(seen->error);
    return seen->danger;
  }

 private:
  struct Seen {
    std::optional<Limit> danger;
    std::exception_ptr error;
  };
  Locked<Seen> seen_;
  std::jthread thread_;
};

// The daemon's timeout starts with the command, and needs a guest that answers.
void fail_if_stuck(const Request& request, Clock::time_point last_progress) {
  constexpr Seconds grace{5};
  if (Clock::now() > after(last_progress, request.command_timeout + grace)) {
    fail(ErrorCode::timeout, "no sandbox has finished its command within --command-timeout");
  }
}

class Trial {
 public:
  Trial(Site& site, const Request& request, const Mix& mix, double rate, std::optional<uint32_t> admitted)
      : site_(site),
        request_(request),
        mix_(mix),
        admitted_(admitted),
        daemon_(site.daemon_pid()),
        meter_(site),
        random_(request.seed),
        watch_(site),
        crowd_(site, request, site.ceiling().sandboxes, site.is_own() ? std::nullopt : admitted),
        step_{.rate = rate} {
    std::vector<double> fractions;
    for (const Guest& guest : mix) fractions.push_back(guest.share.fraction);
    choose_snapshot_ = {fractions.begin(), fractions.end()};
  }

  Step under_load() && {
    // Waiting for a steady population would take a lifetime, so the step starts with one.
    const Seconds first_command = mean_time_until_done(mix_);
    const Seconds rest_of_life = mean_residence(mix_, request_.lifetime) - first_command;
    const size_t population = std::llround(step_.rate * rest_of_life.count());
    fill(population, 2 * step_.rate * first_command.count(), false);
    if (!step_.stopped) stop_if_fewer_than(std::min<size_t>(population, admitted_.value_or(UINT32_MAX)));
    if (step_.stopped) {
      read_host_memory();
    } else {
      stagger_lives(rest_of_life);
      send_arrivals(std::max(request_.warm_up, first_command));
    }
    if (!step_.stopped) meter_.note_sandboxes(crowd_, mix_, random_, step_.memory);
    return std::move(step_);
  }

  Step at_rest(size_t sandboxes) && {
    // An emulated host's memory is known only from the daemon, which looks once a second.
    constexpr std::chrono::seconds daemons_look{2};
    fill(sandboxes, 1, true);
    std::this_thread::sleep_for(daemons_look);
    read_host_memory();
    meter_.note_sandboxes(crowd_, mix_, random_, step_.memory);
    step_.mean_sandboxes = crowd_.held();
    return std::move(step_);
  }

 private:
  bool must_stop() {
    if (!step_.stopped) step_.stopped = watch_.danger();
    return step_.stopped.has_value();
  }

  bool arrive(size_t snapshot, Clock::time_point scheduled, bool stays) {
    // Settings that are being checked keep below the ceiling by themselves.
    if (!admitted_ && crowd_.held() >= site_.ceiling().sandboxes) {
      step_.stopped = site_.ceiling().limit;
      return false;
    }
    crowd_.arrive(snapshot, scheduled, stays);
    step_.peak_sandboxes = std::max(step_.peak_sandboxes, crowd_.held());
    return true;
  }

  void stop_if_fewer_than(size_t population) {
    const auto& visits = crowd_.visits();
    const size_t refused = std::ranges::count_if(visits, [](const Visit& visit) { return !visit.refusal.empty(); });
    step_.stopped = find_shortfall(population, crowd_.held(), refused, visits.size() - crowd_.held() - refused);
  }

  void fill(size_t count, double steady_starts, bool in_turn) {
    const double at_once = std::max<double>(steady_starts, 2 * site_.first_status().host_cpus());
    const auto& visits = crowd_.visits();
    auto last_progress = Clock::now();
    while (!must_stop()) {
      while (keeps_filling(count, crowd_.held(), visits.size() - crowd_.held()) && crowd_.starting() < at_once) {
        if (!arrive(in_turn ? visits.size() % mix_.size() : choose_snapshot_(random_), Clock::now(), true)) return;
      }
      const uint32_t starting = crowd_.starting();
      if (starting == 0) return;
      crowd_.work(Clock::now() + look_interval);
      if (crowd_.starting() < starting) last_progress = Clock::now();
      fail_if_stuck(request_, last_progress);
    }
  }

  void stagger_lives(Seconds rest_of_life) {
    std::uniform_real_distribution<double> part;
    const auto now = Clock::now();
    for (size_t index = 0; index < crowd_.visits().size(); ++index) {
      const auto next_command = after(now, request_.idle.value_or(Seconds::zero()) * part(random_));
      crowd_.give_life(index, next_command, after(now, rest_of_life * part(random_)));
    }
  }

  double latency_ms(const Visit& visit) const {
    if (!visit.failure.empty()) return never_ms;
    return request_.objective.includes_command ? visit.done_ms : visit.ready_ms;
  }

  bool is_answered(const Visit& visit) const {
    return visit.state == Visit::State::gone || latency_ms(visit) != never_ms;
  }

  // Sends each arrival when it is due, whatever has become of the earlier ones, until `end` or until `finished`.
  template <typename Finished>
  void arrive_until(Clock::time_point end, Finished finished) {
    std::exponential_distribution<double> gap(step_.rate);
    for (auto now = Clock::now(); now < end && !must_stop() && !finished();) {
      for (; !step_.gave_up && next_arrival_ <= now; next_arrival_ = after(next_arrival_, Seconds(gap(random_)))) {
        if (!arrive(choose_snapshot_(random_), next_arrival_, false)) return;
      }
      const uint32_t held = crowd_.held();
      crowd_.work(std::min({step_.gave_up ? end : next_arrival_, end, now + look_interval}));
      const auto before = std::exchange(now, Clock::now());
      sandbox_time_ += held * Seconds(now - before);
    }
  }

  void send_arrivals(Seconds warm_up) {
    const auto& visits = crowd_.visits();
    const Seconds measuring = measuring_time(request_, step_.rate),
                  limit(request_.objective.limit_ms / std::milli::den);
    size_t judged = visits.size(), misses = 0;
    const auto gives_up = [&] {
      for (; judged < visits.size() && Clock::now() > after(visits[judged].scheduled, limit); ++judged) {
        misses += latency_ms(visits[judged]) > request_.objective.limit_ms ? 1 : 0;
      }
      return step_.gave_up = is_hopeless(misses, step_.rate * (warm_up + measuring).count(), request_.objective);
    };
    CpuReading first = read_cpus(daemon_);
    next_arrival_ = first.time;
    arrive_until(after(first.time, warm_up), gives_up);
    // A step that does not get through its warm-up is judged by that.
    if (!step_.gave_up && !step_.stopped) {
      first = read_cpus(daemon_);
      sandbox_time_ = {};
      arrive_until(after(first.time, measuring), gives_up);
    }
    const CpuReading last = read_cpus(daemon_);
    step_.cpu = cpu_use_between(first, last);
    step_.mean_sandboxes = sandbox_time_ / (last.time - first.time);
    const uint32_t held = crowd_.held();
    const HostReading full = read_host();

    // The last arrivals wait for their answers under the same load as the others.
    constexpr Seconds grace{2};
    size_t open = 0;
    arrive_until(after(last.time, limit + grace), [&] {
      while (open < visits.size() && is_answered(visits[open])) ++open;
      const bool all_sent = step_.gave_up || next_arrival_ >= last.time;
      return all_sent && (open == visits.size() || visits[open].scheduled >= last.time);
    });
    tally(first.time, last.time);
    meter_.note_host(full, held, step_.memory);
  }

  void tally(Clock::time_point first, Clock::time_point last) {
    const auto within = [&](Clock::time_point time) { return time >= first && time < last; };
    const auto note_failure = [&](const Visit& visit) {
      if (step_.failures++ == 0) step_.first_failure = visit.failure;
    };
    for (const Visit& visit : crowd_.visits()) {
      // A stop does not wait for answers, so their lack says nothing.
      if (visit.stays || !within(visit.scheduled) || (step_.stopped && !is_answered(visit))) continue;
      step_.latencies_ms.push_back(latency_ms(visit));
      step_.lags_ms.push_back(visit.lag_ms);
      if (visit.ready_ms != never_ms) step_.ready_ms.push_back(visit.ready_ms);
      step_.claims += visit.claimed ? 1 : 0;
      if (!visit.refusal.empty()) {
        ++step_.refusals[visit.refusal];
      } else if (!visit.failure.empty()) {
        note_failure(visit);
      }
    }
    // With long lives, few of the sandboxes that fail during a step have arrived during it.
    for (const auto& [time, index] : crowd_.losses()) {
      const Visit& visit = crowd_.visits()[index];
      if (!within(time) || (!visit.stays && within(visit.scheduled))) continue;
      step_.latencies_ms.push_back(never_ms);
      note_failure(visit);
    }
    for (const Crowd::Command& command : crowd_.later_commands()) {
      if (within(command.due)) step_.later_commands_ms.push_back(command.took_ms);
    }
  }

  void read_host_memory() { meter_.note_host(site_.read(site_.client()), crowd_.held(), step_.memory); }

  Site& site_;
  const Request& request_;
  const Mix& mix_;
  std::optional<uint32_t> admitted_;
  pid_t daemon_;
  MemoryMeter meter_;
  std::mt19937_64 random_;
  std::discrete_distribution<size_t> choose_snapshot_;
  Watch watch_;
  Crowd crowd_;
  Step step_;
  Clock::time_point next_arrival_;
  Seconds sandbox_time_{};
};

// Returns the guest's size and times.
Guest try_once(Site& site, const Request& request, size_t snapshot) {
  const Share& share = request.mix[snapshot];
  Watch watch(site);
  Crowd crowd(site, request, 1);
  const auto start = Clock::now();
  for (crowd.arrive(snapshot, start, true); crowd.starting() > 0; crowd.work(Clock::now() + look_interval)) {
    if (const auto danger = watch.danger()) fail(ErrorCode::exhausted, "one sandbox is too much: ", danger->evidence);
    fail_if_stuck(request, start);
  }
  const Visit& visit = crowd.visits().front();
  if (!visit.failure.empty()) {
    fail(ErrorCode::guest_failed, "the workload fails in ", share.snapshot, " without any load: ", visit.failure);
  }
  const proto::Sandbox sandbox = site.client().inspect(visit.sandbox);
  // Not left to the end of the connection, which the next try could overtake.
  site.client().remove(visit.sandbox);
  return {.share = share,
          .vcpus = sandbox.vcpus(),
          .memory_bytes = sandbox.memory_bytes(),
          .private_bytes = sandbox.private_memory_bytes(),
          .until_ready = Seconds(visit.ready_ms / std::milli::den),
          .until_done = Seconds(visit.done_ms / std::milli::den)};
}

}  // namespace

Mix try_workload(Site& site, const Request& request) {
  // The first loads the snapshot.
  constexpr size_t tries = 3;
  Mix mix;
  for (size_t snapshot = 0; snapshot < request.mix.size(); ++snapshot) {
    Mix tried;
    while (tried.size() < tries) tried.push_back(try_once(site, request, snapshot));
    mix.push_back(std::ranges::min(tried, {}, &Guest::until_done));
  }
  site.await_teardown();
  return mix;
}

Step run_step(Site& site, const Request& request, const Mix& mix, Phase phase, double rate,
              std::optional<uint32_t> admitted) {
  Step step{.rate = rate, .stopped = site.await_pools()};
  if (step.stopped) {
    // The pools alone were too much, which says nothing of how many sandboxes fit.
    step.peak_sandboxes = site.ceiling().sandboxes;
  } else {
    step = Trial(site, request, mix, rate, admitted).under_load();
  }
  step.phase = phase;
  site.await_teardown();
  return step;
}

Step measure_memory_alone(Site& site, const Request& request, const Mix& mix) {
  constexpr size_t for_each_snapshot = 4;
  const size_t count = std::min<size_t>(for_each_snapshot * mix.size(), site.ceiling().sandboxes);
  Step step = Trial(site, request, mix, 0, std::nullopt).at_rest(count);
  step.phase = Phase::memory;
  site.await_teardown();
  return step;
}

}  // namespace forkd::bench::plan
