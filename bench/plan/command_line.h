#pragma once

#include <CLI/CLI.hpp>
#include <algorithm>
#include <span>

#include "bench/plan/planner.h"

// In a header, so that only the program's main file pays for compiling CLI11.
namespace forkd::bench::plan {

inline CLI::App* add_command(CLI::App& app, std::span<char*> words, Arguments& to) {
  CLI::App* plan = app.add_subcommand("plan", "How much of a workload a host carries within a latency objective");
  plan->footer("Example: forkd-bench plan --socket /run/forkd/forkd.sock --snapshot base=3,db=1 -- python3 -c pass");
  std::string group;
  const auto add = [&](const char* name, auto& value, const char* type, const char* description) {
    return plan->add_option(name, value, description)->type_name(type)->group(group);
  };
  plan->add_option("command", to.command, "The workload, after --. By default `true`, or `ping` for the probe guest")
      ->default_str("");
  // CLI11 would take a word in square brackets for a list.
  plan->callback([words, &to] {
    const auto dashes =
        std::ranges::find(words, std::string_view("--"), [](char* word) { return std::string_view(word); });
    const std::vector<std::string> command(dashes == words.end() ? dashes : dashes + 1, words.end());
    if (!to.command.empty() &&
        (command.empty() || (to.command.size() > command.size() && to.command[0] != command[0]))) {
      throw CLI::ValidationError("'" + to.command[0] + "' is not a flag; put -- before the workload's command");
    }
    to.command = command;
  });

  group = "Workload";
  add("--snapshot", to.snapshots, "NAME[=WEIGHT]", "The mix, with commas")->delimiter(',')->allow_extra_args(false);
  add("--lifetime", to.lifetime, "TIME", "From a sandbox's arrival to its removal");
  add("--idle", to.idle, "TIME", "Runs the command again after each pause of this length");
  add("--rate", to.rate, "NUMBER", "Arrivals a second that you expect. The ramp starts there");
  add("--objective", to.objective, "pNN=TIME", "A percentile of the latency, and its limit");
  add("--until", to.until, "ready|command", "Latency ends when the sandbox is ready, or its first command ends");

  group = "Daemon";
  add("--socket", to.socket, "PATH", "Of a running daemon, in place of the planner's own");
  add("--import", to.imports, "[NAME=]FILE", "An exported snapshot, for its own")
      ->allow_extra_args(false)
      ->default_str("");
  add("--host", to.host, "auto|kvm|emulated", "Of its own");
  plan->add_flag("--no-pools", to.no_pools, "Sets no warm pools, and advises none")->group(group);

  group = "Ramp";
  add("--duration", to.duration, "TIME", "That each step measures, at least");
  add("--warm-up", to.warm_up, "TIME", "Of arrivals before that");
  add("--steps", to.steps, "COUNT", "At most, before the two of the check");
  add("--seed", to.seed, "NUMBER", "Of the arrivals");
  add("--command-timeout", to.command_timeout, "TIME", "A command that takes longer has failed");
  add("--max-sandboxes", to.max_sandboxes, "COUNT", "Stops a step that needs more at once");
  add("--max-memory", to.max_memory, "SIZE", "Stops a step that takes more of the host's");

  group = "Report";
  add("--target-cpus", to.target_cpus, "COUNT", "Of a host to estimate for");
  add("--target-memory", to.target_memory, "SIZE", "Likewise");
  plan->add_flag("--json", to.json, "Prints one JSON object")->group(group);
  plan->add_flag("--csv", to.csv, "Prints a row for each step")->group(group);
  add("--out", to.out, "FOLDER", "Also writes plan.txt, plan.json, plan.csv, plan.html and forkd.toml there");
  return plan;
}

}  // namespace forkd::bench::plan
