#include <google/protobuf/stubs/logging.h>
#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>

#include <CLI/CLI.hpp>
#include <csignal>

#include "base/error.h"
#include "base/install_paths.h"
#include "forkd/daemon.h"
#include "forkd/emulated/daemon_launch.h"
#include "forkd/emulated/kvm_check.h"

namespace forkd::daemon {
namespace {

constexpr int exit_usage = 2;

struct Flags {
  Settings settings{.state_dir = default_state_dir(), .socket_path = default_socket_path()};
  std::string host = "auto";
  std::string log_level = "info";
  std::string cache_budget = "4G";
  std::string prefetch = "working-set";
  std::string emulated_memory;
  bool no_io_uring = false;
};

const std::map<std::string, snapshot::Prefetch> prefetch_policies{{"working-set", snapshot::Prefetch::working_set},
                                                                  {"eager", snapshot::Prefetch::eager},
                                                                  {"on-demand", snapshot::Prefetch::on_demand}};

std::string size_problem(const std::string& text) {
  try {
    parse_size(text);
    return "";
  } catch (const Error& error) {
    return error.what();
  }
}

void declare_flags(CLI::App& app, Flags& flags) {
  constexpr size_t max_shells = 1024;
  app.footer("Example: forkd --state-dir ~/forkd-state --socket ~/forkd.sock");
  app.set_version_flag("--version", "forkd " FORKD_VERSION);
  app.option_defaults()->always_capture_default();
  app.add_option("--state-dir", flags.settings.state_dir, "Where snapshots and settings are kept")->type_name("DIR");
  app.add_option("--socket", flags.settings.socket_path, "Where to listen")->type_name("PATH");
  app.add_option("--host", flags.host, "Where VMs run; auto emulates a host if /dev/kvm cannot run Linux")
      ->check(CLI::IsMember({"auto", "kvm", "emulated"}));
  app.add_option("--shells", flags.settings.shells_per_shape, "Empty VMs to keep ready for each size of guest")
      ->check(CLI::Range(size_t{0}, max_shells));
  app.add_option("--cache-budget", flags.cache_budget, "Beyond this much cached snapshot memory, idle caches go")
      ->type_name("SIZE")
      ->check(size_problem);
  app.add_option("--prefetch", flags.prefetch, "What is read before a guest asks for it")
      ->check(CLI::IsMember(prefetch_policies));
  app.add_flag("--no-io-uring", flags.no_io_uring, "Read snapshots with plain reads");
  app.add_option("--emulated-memory", flags.emulated_memory, "Of the emulated host; by default half of this machine's")
      ->type_name("SIZE")
      ->check(size_problem);
  app.add_option("--log-level", flags.log_level, "The least that is logged, to standard error")
      ->check(CLI::IsMember({"debug", "info", "warning", "error"}));
  app.add_flag("--inside-emulated-host", flags.settings.emulated)->group("");
}

bool needs_emulation(const std::string& host) {
  if (host != "auto") return host == "emulated";
  const emulated::KvmVerdict verdict = emulated::check_kvm();
  if (!verdict.runs_linux) spdlog::warn("{}", verdict.reason);
  return !verdict.runs_linux;
}

int run_emulated(const Flags& flags) {
  spdlog::warn("running on an emulated host: everything works, but far more slowly than on hardware");
  emulated::DaemonLaunch launch{
      .state_dir = flags.settings.state_dir,
      .socket_path = flags.settings.socket_path,
      .daemon_arguments = {"--shells", cat(flags.settings.shells_per_shape), "--cache-budget", flags.cache_budget,
                           "--prefetch", flags.prefetch, "--log-level", flags.log_level}};
  if (flags.no_io_uring) launch.daemon_arguments.emplace_back("--no-io-uring");
  if (!flags.emulated_memory.empty()) launch.memory_bytes = parse_size(flags.emulated_memory);
  return emulated::run_daemon(launch);
}

int run_with_flags(Flags& flags) {
  spdlog::set_level(spdlog::level::from_str(flags.log_level));
  if (needs_emulation(flags.host)) return run_emulated(flags);
  flags.settings.pages = {.cache_budget_bytes = parse_size(flags.cache_budget),
                          .use_io_uring = !flags.no_io_uring,
                          .prefetch = prefetch_policies.at(flags.prefetch)};
  serve_until_stopped(flags.settings);
}

}  // namespace
}  // namespace forkd::daemon

int main(int argc, char** argv) {
  using namespace forkd::daemon;
  std::signal(SIGPIPE, SIG_IGN);
  // A write beyond RLIMIT_FSIZE is to fail like one on a full disk.
  std::signal(SIGXFSZ, SIG_IGN);
  // Otherwise each malformed message from a guest or a client would write to the log.
  google::protobuf::SetLogHandler(nullptr);
  spdlog::set_default_logger(spdlog::stderr_logger_mt("forkd"));
  spdlog::set_pattern("%Y-%m-%d %H:%M:%S.%e %l: %v");

  CLI::App app("Forks microVMs from golden snapshots, and hands them out over a Unix socket.", "forkd");
  try {
    Flags flags;
    declare_flags(app, flags);
    app.parse(argc, argv);
    return run_with_flags(flags);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? EXIT_SUCCESS : exit_usage;
  } catch (const std::exception& error) {
    spdlog::error("{}", error.what());
    return EXIT_FAILURE;
  }
}
