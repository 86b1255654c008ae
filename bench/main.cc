#include <CLI/CLI.hpp>
#include <csignal>
#include <filesystem>
#include <iostream>

#include "bench/benchmarks.h"
#include "bench/plan/command_line.h"

namespace forkd::bench {
namespace {

constexpr int exit_usage = 2;

void run_benchmark(CLI::App& app, int argc, char** argv) {
  bool json = false;
  std::string memory = "256M", interval = "10ms", only;
  LatencyOptions latency_options;
  GatewayOptions gateway_options;
  size_t paging_runs = 7, branch_runs = 21, clones = 100, sandboxes = 2000, burst_requests = 1000;
  double arrivals_per_second = 15;

  app.require_subcommand(1);
  app.footer("Example: forkd-bench latency --json");
  app.option_defaults()->always_capture_default();
  CLI::App* latency = app.add_subcommand("latency", "From a request to the guest's answer, for each tier");
  latency->add_option("--memory", memory, "Of the guest")->type_name("SIZE");
  latency->add_option("--requests", latency_options.requests, "For each tier")->check(CLI::PositiveNumber);
  latency->add_option("--interval", interval, "From one request to the next")->type_name("TIME");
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
  CLI::App* gateway = app.add_subcommand("gateway", "What a running fleet's gateway adds to a direct request");
  gateway->add_option("--gateway", gateway_options.gateway_socket, "A gateway's socket")->required();
  gateway->add_option("--node", gateway_options.node_socket, "A node's socket")->required();
  gateway->add_option("--snapshot", gateway_options.snapshot, "Of the probe guest");
  gateway->add_option("--requests", gateway_options.requests, "For each of the two")->check(CLI::PositiveNumber);
  for (CLI::App* command : app.get_subcommands({})) command->add_flag("--json", json, "Prints one JSON object");
  plan::Arguments plan_arguments;
  const CLI::App* planner = plan::add_command(app, std::span(argv, argc), plan_arguments);
  app.parse(argc, argv);
  if (*planner) return plan::run(plan_arguments);

  Report report;
  report.add("guest", "probe");
  for (const char* module : {"kvm_intel", "kvm_amd", "kvm_pvm"}) {
    if (std::filesystem::exists(std::filesystem::path("/sys/module") / module / "parameters")) {
      report.add("kvm", module);
      break;
    }
  }
  latency_options.memory_bytes = parse_size(memory);
  latency_options.interval = parse_duration(interval);
  if (*latency) measure_latency(latency_options, report);
  if (*paging && only != "sharing") measure_cold_starts(paging_runs, report);
  if (*paging && only != "cold-start") measure_sharing(clones, report);
  if (*branch) measure_branch(branch_runs, report);
  if (*density) measure_density(sandboxes, report);
  if (*burst) measure_burst(burst_requests, report);
  if (*pool) measure_pool_sizing(arrivals_per_second, report);
  if (*gateway) measure_gateway(gateway_options, report);
  std::cout << (json ? report.json() : report.table());
}

}  // namespace
}  // namespace forkd::bench

int main(int argc, char** argv) {
  // Ctrl-C reaches the daemon too. Its end fails the benchmark, which then removes its files.
  std::signal(SIGINT, [](int) {});
  CLI::App app("Measures forkd with the probe guest, on a daemon of its own.", "forkd-bench");
  try {
    forkd::bench::run_benchmark(app, argc, argv);
    return EXIT_SUCCESS;
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? EXIT_SUCCESS : forkd::bench::exit_usage;
  } catch (const std::exception& error) {
    std::cerr << "forkd-bench: " << error.what() << "\n";
    return EXIT_FAILURE;
  }
}
