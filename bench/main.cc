#include <CLI/CLI.hpp>
#include <csignal>
#include <iostream>

#include "bench/benchmarks.h"
#include "bench/compare/compare.h"
#include "bench/plan/command_line.h"
#include "bench/plan/host_reading.h"

namespace forkd::bench {
namespace {

constexpr int exit_usage = 2;

CLI::App* add_compare_command(CLI::App& app, CompareOptions& options) {
  CLI::App* compare = app.add_subcommand("compare", "forkd beside QEMU, Firecracker and a bare recipe, on one guest");
  CLI::Option* is_linux = compare->add_flag("--linux", options.linux_guest, "In place of the probe guest");
  compare->add_option("--runs", options.runs, "Of each row: 100, or 5 for Linux")
      ->check(CLI::PositiveNumber)
      ->default_str("");
  compare->add_option("--firecracker", options.firecracker, "A Firecracker program")->check(CLI::ExistingFile);
  compare->add_option("--image", options.image, "In place of the default image. It needs python3 and git")
      ->needs(is_linux);
  CLI::Option* project = compare->add_option("--project", options.project, "A Git repository for the guest to clone");
  CLI::Option* task = compare->add_option("--task", options.task, "A shell command to run in the clone");
  project->check(CLI::ExistingDirectory)->needs(is_linux)->needs(task);
  task->needs(project);
  compare->add_option("--files", options.files)->group("");
  return compare;
}

int run_benchmark(CLI::App& app, int argc, char** argv) {
  bool json = false;
  std::string memory = "256M", interval = "10ms", only;
  LatencyOptions latency_options;
  GatewayOptions gateway_options;
  CompareOptions compare_options;
  size_t paging_runs = 7, branch_runs = 21, clones = 100, sandboxes = 2000, burst_requests = 1000,
         traced_requests = 300;
  double arrivals_per_second = 15;

  app.require_subcommand(1);
  app.footer("Example: forkd-bench latency --json");
  app.option_defaults()->always_capture_default();
  CLI::App* latency = app.add_subcommand("latency", "From a request to the guest's answer, for each tier");
  latency->add_option("--memory", memory, "Of the guest")->type_name("SIZE");
  latency->add_option("--requests", latency_options.requests, "For each tier")->check(CLI::PositiveNumber);
  latency->add_option("--interval", interval, "From one request to the next")->type_name("TIME");
  CLI::App* trace = app.add_subcommand("trace", "When each step of a fork and of a claim ends");
  trace->add_option("--requests", traced_requests, "For each of the two")->check(CLI::PositiveNumber);
  CLI::App* compared = add_compare_command(app, compare_options);
  CLI::App* paging = app.add_subcommand("paging", "Cold starts from disk, and the memory that clones share");
  paging->add_option("--runs", paging_runs, "Of each kind of cold start")->check(CLI::PositiveNumber);
  paging->add_option("--clones", clones, "That read the same memory")->check(CLI::PositiveNumber);
  paging->add_option("--only", only, "One of the two parts")->check(CLI::IsMember({"cold-start", "sharing"}));
  CLI::App* branch = app.add_subcommand("branch", "How long a branch stops its parent, beside a bare fork(2)");
  branch->add_option("--runs", branch_runs, "For each size of guest")->check(CLI::PositiveNumber);
  CLI::App* density = app.add_subcommand("density", "The memory of many live sandboxes, and forks among them");
  density->add_option("--sandboxes", sandboxes, "How many")->check(CLI::Range(200, 100'000));
  CLI::App* burst = app.add_subcommand("burst", "Many requests at once, within the host's capacity and beyond it");
  burst->add_option("--requests", burst_requests, "How many")->check(CLI::Range(2, 4000));
  CLI::App* pool = app.add_subcommand("pool", "How a warm pool follows a tenfold step in arrivals");
  pool->add_option("--rate", arrivals_per_second, "Arrivals a second before the step")->check(CLI::Range(1, 10'000));
  size_t tenants = 100;
  CLI::App* scale = app.add_subcommand("scale", "What calls and jobs cost on a host that holds ten times as much");
  scale->add_option("--tenants", tenants, "On the smaller host")->check(CLI::Range(2, 200));
  CLI::App* gateway = app.add_subcommand("gateway", "What a running fleet's gateway adds to a direct request");
  gateway->add_option("--gateway", gateway_options.gateway_socket, "A gateway's socket")->required();
  gateway->add_option("--node", gateway_options.node_socket, "A node's socket")->required();
  gateway->add_option("--snapshot", gateway_options.snapshot, "Of the probe guest");
  gateway->add_option("--requests", gateway_options.requests, "For each of the two")->check(CLI::PositiveNumber);
  for (CLI::App* command : app.get_subcommands({})) command->add_flag("--json", json, "Prints one JSON object");
  plan::Arguments plan_arguments;
  const CLI::App* planner = plan::add_command(app, std::span(argv, argc), plan_arguments);
  app.parse(argc, argv);
  if (*planner) {
    plan::run(plan_arguments);
    return EXIT_SUCCESS;
  }

  if (needs_emulated_host(compare_options)) return compare_on_emulated_host(compare_options, {argv, argv + argc});

  Report report;
  report.add("guest", compare_options.linux_guest ? "linux" : "probe");
  if (*compared) report.add("host", compare_options.files.empty() ? "native" : "emulated");
  if (const std::string module = plan::kvm_module(); !module.empty()) report.add("kvm", module);
  latency_options.memory_bytes = parse_size(memory);
  latency_options.interval = parse_duration(interval);
  if (*latency) measure_latency(latency_options, report);
  if (*trace) trace_starts(traced_requests, report);
  if (*compared) compare(compare_options, report);
  if (*paging && only != "sharing") measure_cold_starts(paging_runs, report);
  if (*paging && only != "cold-start") measure_sharing(clones, report);
  if (*branch) measure_branch(branch_runs, report);
  if (*density) measure_density(sandboxes, report);
  if (*burst) measure_burst(burst_requests, report);
  if (*pool) measure_pool_sizing(arrivals_per_second, report);
  if (*scale) measure_scale(tenants, report);
  if (*gateway) measure_gateway(gateway_options, report);
  std::cout << (json ? report.json() : report.table());
  return EXIT_SUCCESS;
}

}  // namespace
}  // namespace forkd::bench

int main(int argc, char** argv) {
  // Ctrl-C reaches the daemon too. Its end fails the benchmark, which then removes its files.
  std::signal(SIGINT, [](int) {});
  CLI::App app("Measures forkd with the probe guest, on a daemon of its own.", "forkd-bench");
  try {
    return forkd::bench::run_benchmark(app, argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? EXIT_SUCCESS : forkd::bench::exit_usage;
  } catch (const std::exception& error) {
    std::cerr << "forkd-bench: " << error.what() << "\n";
    return EXIT_FAILURE;
  }
}
