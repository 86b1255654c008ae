#include "bench/plan/planner.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <unistd.h>

#include <filesystem>
#include <iostream>
#include <thread>

#include "base/file.h"
#include "bench/plan/page.h"
#include "bench/plan/records.h"
#include "bench/plan/summary.h"
#include "bench/plan/trial.h"

namespace forkd::bench::plan {
namespace {

void require_reachable_objective(const Plan& plan) {
  const Objective& objective = plan.request.objective;
  double late_percent = 0;
  for (const Guest& guest : plan.mix) {
    const double ms = (objective.includes_command ? guest.until_done : guest.until_ready).count() * std::milli::den;
    // A pool may yet take the fork out of that time.
    const double best_ms = ms - (plan.request.pools ? guest.until_ready.count() * std::milli::den : 0);
    if (best_ms > objective.limit_ms) late_percent += 100 * guest.share.fraction;
    if (late_percent > 100 - objective.percent) {
      fail(ErrorCode::invalid_argument, guest.share.snapshot, " takes ", format_ms(ms),
           " without any load, so no rate can meet the objective; raise it",
           objective.includes_command ? ", or leave the command out of it with --until ready" : "");
    }
  }
}

void note_other_work(const Site& site, Plan& plan) {
  constexpr std::chrono::milliseconds look{250};
  constexpr double noticeable = 0.15;
  const CpuReading first = read_cpus(0);
  std::this_thread::sleep_for(look);
  if (const double busy = cpu_use_between(first, read_cpus(0)).busy; busy > noticeable) {
    plan.notes.push_back(
        fmt::format("The CPUs were {:.0f}% busy before any load. Other work counts as the "
                    "sandboxes' cost, so repeat this on a quiet host.",
                    100 * busy));
  }
  if (const proto::Status& status = site.first_status(); status.sandboxes() > 0) {
    plan.notes.push_back(
        cat("The daemon had other sandboxes: ", status.sandboxes(),
            ". The answer is what fits beside them, and `sandboxes` in the settings leaves them out."));
  }
}

void take_step(Site& site, Plan& plan, Phase phase, double rate, std::optional<uint32_t> admitted = std::nullopt) {
  std::cerr << fmt::format("{}: {} a second for {:.0f} s ... ", name_of(phase), format_rate(rate),
                           measuring_time(plan.request, rate).count());
  try {
    plan.steps.push_back(run_step(site, plan.request, plan.mix, phase, rate, admitted));
  } catch (const std::exception&) {
    std::cerr << "\n";
    throw;
  }
  std::cerr << describe_outcome(plan.steps.back(), plan.request.objective) << "\n";
}

void ramp_and_check(Site& site, Plan& plan) {
  const Request& request = plan.request;
  const Seconds residence = mean_residence(plan.mix, request.lifetime);
  while (const auto rate = next_rate(plan.steps, request, residence)) {
    if (request.pools) site.set_pools(size_pools(plan.mix, *rate));
    take_step(site, plan, Phase::ramp, *rate);
  }
  const auto [held, broken] = find_bracket(plan.steps, request.objective);
  if (broken != nullptr) plan.limit = find_limit(*broken, request.objective);
  if (held == nullptr) {
    plan.notes.emplace_back("No step held. Try a lower --rate, more --steps or a wider --objective.");
    return;
  }
  Request unbounded = request;
  unbounded.steps = SIZE_MAX;
  if (next_rate(plan.steps, unbounded, residence)) {
    plan.notes.emplace_back(
        "The ramp ran out of --steps before it had closed in on the limit. The host may carry more.");
  }

  const double rate = safety_margin * held->rate, sandboxes = rate * residence.count();
  const uint32_t admitted = admission_limit(sandboxes, held->peak_sandboxes, site.ceiling().sandboxes);
  plan.answer = {rate, sandboxes, advise(request, plan.mix, held->memory, plan.host, admitted, rate)};
  if (request.target) {
    plan.estimate =
        extrapolate(request, plan.mix, *held, plan.limit.value_or(Limit()), plan.host.cpus, *request.target);
  }

  site.apply(plan.answer->settings);
  take_step(site, plan, Phase::check, rate, admitted);
  take_step(site, plan, Phase::overload, overload_factor * rate, admitted);
  if (!site.is_own()) {
    plan.notes.emplace_back(
        "A running daemon keeps its own [limits]. For the check it got the pools, and the planner itself refused "
        "arrivals beyond `sandboxes`.");
  }
}

void note_doubts(Plan& plan) {
  constexpr uint32_t few_sandboxes = 100;
  constexpr double much_stolen = 0.1;
  const Step* step = costed_step(plan);
  if (step == nullptr) return;
  if (step->memory.sandboxes < few_sandboxes) {
    plan.notes.push_back(cat("The host's memory for each sandbox is rough: the number alive when it was read was ",
                             step->memory.sandboxes, "."));
  }
  const Request& request = plan.request;
  if (request.idle && (plan.emulated || request.lifetime > request.warm_up + measuring_time(request, step->rate))) {
    plan.notes.push_back(
        cat("No sandbox lived its whole --lifetime, so memory that grows with each command is "
            "understated.",
            plan.emulated ? "" : " Set --warm-up to the lifetime to include it."));
  }
  if (!plan.emulated && step->cpu.stolen > much_stolen) {
    plan.notes.push_back(fmt::format("A hypervisor took {:.0f}% of this machine's CPU time.", 100 * step->cpu.stolen));
  }
}

Plan make_plan(const Request& request) {
  Site site(request);
  const proto::Status& status = site.first_status();
  Plan plan{.request = request,
            .host = {status.host_cpus(), status.host_memory_bytes()},
            .kvm = kvm_module(),
            .emulated = site.is_emulated()};
  for (const Share& share : request.mix) site.client().inspect_snapshot(share.snapshot);
  if (const auto danger = site.find_danger(site.client())) {
    fail(ErrorCode::exhausted, "there is no room for any load: ", danger->evidence);
  }
  if (site.ceiling().sandboxes == 0) {
    fail(ErrorCode::exhausted, "there is no room for any load: ", site.ceiling().limit.evidence);
  }
  if (request.pools && !status.admin()) {
    plan.request.pools = false;
    plan.notes.emplace_back("Only an administrator sets pools, so they stayed as they were, and none are advised.");
  }
  if (status.admin()) site.turn_off_automatic_pools(request.mix);
  if (!plan.emulated) note_other_work(site, plan);
  plan.mix = try_workload(site, request);

  if (plan.emulated) {
    plan.steps.push_back(measure_memory_alone(site, request, plan.mix));
    const HostSize machine{std::thread::hardware_concurrency(), read_host().memory_bytes};
    plan.estimate = extrapolate_memory(request, plan.mix, plan.steps.back().memory, request.target.value_or(machine));
    plan.notes.emplace_back(
        "The host is emulated, and its times say nothing of a real one. There is no ramp and no check, and no advice "
        "on latency, rate, CPU or pools.");
  } else {
    require_reachable_objective(plan);
    ramp_and_check(site, plan);
  }
  note_doubts(plan);
  return plan;
}

void write_files(const Plan& plan, const std::string& folder) {
  const auto write = [&](const char* name, const std::string& text) {
    constexpr mode_t for_everyone = 0666;
    const std::string path = cat(folder, "/", name);
    write_all(open_file(path, O_WRONLY | O_CREAT | O_TRUNC, for_everyone).get(), bytes_of(text), path);
  };
  write("plan.txt", to_text(plan));
  write("plan.json", to_json(plan));
  write("plan.csv", to_csv(plan));
  write("plan.html", to_html(plan));
  write("forkd.toml", settings_file(plan));
}

}  // namespace

void run(const Arguments& arguments) {
  const Request request = parse_request(arguments);
  // Before the run, which is too long to lose to a typing error.
  if (!arguments.out.empty()) {
    std::error_code error;
    std::filesystem::create_directories(arguments.out, error);
    if (error) fail_errno(error.value(), cat("create ", printable(arguments.out)));
    check(::access(arguments.out.c_str(), W_OK | X_OK), "write in ", printable(arguments.out));
  }
  catch_interruptions();
  try {
    const Plan plan = make_plan(request);
    if (!arguments.out.empty()) write_files(plan, arguments.out);
    std::cout << (arguments.json ? to_json(plan) : arguments.csv ? to_csv(plan) : to_text(plan));
  } catch (const std::exception&) {
    // Ctrl-C reaches our own daemon too, whose end may be noticed first.
    throw_if_interrupted();
    throw;
  }
}

}  // namespace forkd::bench::plan
