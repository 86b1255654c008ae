#include "tools/forkctl/command_line.h"

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <algorithm>
#include <cstdlib>
#include <functional>
#include <map>
#include <optional>

#include "base/error.h"
#include "base/install_paths.h"
#include "base/units.h"
#include "client/client.h"
#include "tools/builder/builder.h"
#include "tools/forkctl/doctor.h"
#include "tools/forkctl/exec.h"
#include "tools/forkctl/exit_status.h"
#include "tools/forkctl/record.h"
#include "tools/forkctl/report.h"
#include "tools/forkctl/terminal.h"

namespace forkd::forkctl {
namespace {

// Protobuf refuses a string field that is not UTF-8, and the daemon would answer by hanging up.
std::string require_plain_text(const std::string& text) {
  if (text.empty()) return "it is empty";
  return without_controls(text) == text ? "" : cat("'", text, "' is not printable UTF-8");
}

// Declares the commands and their options, and carries out the one that was chosen. Only one ever is, so commands
// share the members that their options fill.
class CommandLine {
 public:
  CommandLine() {
    app_.set_version_flag("--version", "forkctl " FORKD_VERSION);
    app_.require_subcommand(0, 1);
    app_.footer("Example:\n  forkctl build base\n  forkctl run base -- python3 -c 'print(6*7)'");
    add_socket(app_);
    declare_host_commands();
    declare_build();
    declare_running_commands();
    declare_sandbox_commands();
    declare_state_commands();
    declare_snapshot_commands();
    declare_pool_commands();
  }

  int run(std::vector<std::string> arguments) {
    // The parser never sees the guest's command, so it cannot take any of its words for an option or a list.
    const auto dashes = std::ranges::find(arguments, "--");
    if (dashes != arguments.end()) argv_.assign(dashes + 1, arguments.end());
    arguments.erase(dashes, arguments.end());
    std::ranges::reverse(arguments);
    try {
      app_.parse(arguments);
    } catch (const CLI::Success& request) {
      return app_.exit(request);
    } catch (const CLI::ExtrasError& error) {
      fail_usage(cat(error.what(), takes_command() && argv_.empty() ? " (put -- before the command)" : ""));
    } catch (const CLI::ParseError& error) {
      fail_usage(error.what());
    }
    const auto action = actions_.find(&chosen());
    if (action == actions_.end()) fail_usage("name a command");
    if (takes_command() && argv_.empty()) fail_usage("give the command to run after --");
    if (!takes_command() && !argv_.empty()) fail_usage("only run and exec take words after --");
    action->second();
    return status_;
  }

 private:
  void declare_host_commands() {
    add_json(add(app_, "doctor", "Say what this host can do, and how to mend what it cannot", "doctor",
                 [this] { status_ = run_doctor(socket_path(), format()); }));
    add_json(add(app_, "status", "Show the daemon's capacity; exits 0 once it is ready", "status --json",
                 [this] { report(daemon().status(), format()); }));
  }

  void declare_build() {
    auto& build =
        add(app_, "build", "Boot an image and freeze it as a golden snapshot",
            "build tools --from rootfs.tar.gz --memory 1G", [this] {
              if (!memory_.empty()) build_.memory_bytes = parse_size(memory_);
              if (!disk_.empty()) build_.disk_bytes = parse_size(disk_);
              build_.progress = print_note;
              const auto snapshot = probe_ ? builder::build_probe(daemon(), name_, build_)
                                           : builder::build_linux(daemon(), name_, source_, build_);
              print_note(cat("Built ", name_, ", which takes ", format_size(snapshot.stored_bytes()), " on disk"));
              print_id(snapshot);
            });
    add_word(build, "NAME", name_, "NAME or NAME:TAG");
    auto* from =
        build
            .add_option(
                "--from", source_,
                "A container image or a root file system: PATH[:NAME] or docker://REFERENCE (default: Debian 12)")
            ->type_name("SOURCE")
            ->check([](const std::string& path) { return path.empty() ? "it is empty" : ""; });
    auto* probe =
        build.add_flag("--probe", probe_, "The tiny guest that benchmarks use, in place of Linux")->excludes(from);
    build.add_option("--memory", memory_, "The guest's memory (default: 512M; 256M with --probe)")->type_name("SIZE");
    build.add_option("--vcpus", build_.vcpus, "The guest's CPUs (default: 1)")->type_name("N");
    build.add_option("--disk", disk_, "The guest's disk (default: 4G; 16M with --probe)")->type_name("SIZE");
    auto* kernel = build.add_option("--kernel", build_.kernel, "Another kernel, as an ELF file or a bzImage")
                       ->type_name("FILE")
                       ->excludes(probe);
    build.add_option("--modules", build_.modules, "That kernel's lib/modules/RELEASE")->type_name("DIR")->needs(kernel);
    add_text(build, "--kernel-args", build_.kernel_arguments, "Added to the kernel's command line");
    build.add_flag("--no-cache", build_.remake_default_image, "Make the Debian image afresh, with today's packages");
    add_json(build);
  }

  void declare_running_commands() {
    auto& run = add(app_, "run", "Run a command in a new sandbox, then remove the sandbox: run SNAPSHOT -- COMMAND...",
                    "run base -- python3 -c 'print(6*7)'", [this] {
                      const auto command = guest_command();
                      const auto options = sandbox_options();
                      status_ = run_in_new_sandbox(daemon(), name_, options, command);
                    });
    add_word(run, "SNAPSHOT", name_, "A name or an ID");
    add_exec_options(run, "Keep the sandbox, print its ID and leave the command running");
    add_labels(run, "A label for the sandbox");

    auto& exec =
        add(app_, "exec", "Run a command in a sandbox: exec ID -- COMMAND...", "exec -it 3f2a -- bash", [this] {
          auto command = guest_command();
          for (const std::string& variable : environment()) command.add_env(variable);
          status_ = exec_command(daemon(), id_, command);
        });
    add_id(exec);
    add_exec_options(exec, "Print the command's process ID and leave it running");
  }

  void declare_sandbox_commands() {
    auto& create = add(app_, "create", "Make a sandbox and print its ID", "create --label job=17 base", [this] {
      const auto options = sandbox_options();
      print_id(daemon().create(name_, options));
    });
    add_word(create, "SNAPSHOT", name_, "A name or an ID");
    add_labels(create, "A label for the sandbox");
    add_environment(create);
    add_json(create);

    auto& list = add(app_, "ls", "List sandboxes", "ls --label job=17", [this] {
      const Labels wanted = labels();
      print_ids(daemon().list_sandboxes(wanted), quiet_);
    });
    add_labels(list, "Only those with this label");
    list.add_flag("-q,--quiet", quiet_, "Print only the IDs");
    add_json(list);

    add_json(add_id(add(app_, "inspect", "Describe a sandbox", "inspect 3f2a",
                        [this] { report(daemon().inspect(id_), format()); })));
    add_id(add(app_, "logs", "Print the end of a sandbox's console", "logs 3f2a",
               [this] { print(without_controls(daemon().logs(id_))); }));
    add_words(add(app_, "rm", "Remove sandboxes", "rm 3f2a 9c41", [this] { for_each_word(&client::Client::remove); }),
              "ID", "IDs, or prefixes of them");
  }

  void declare_state_commands() {
    auto& branch = add(app_, "branch", "Fork a running sandbox and print the new IDs", "branch 3f2a -n 4", [this] {
      const auto options = sandbox_options();
      print_ids(daemon().branch(id_, count_, options), true);
    });
    add_id(branch).add_option("-n,--count", count_, "How many (default: 1)")->type_name("COUNT");
    add_labels(branch, "A label, on top of the parent's");
    add_environment(branch);
    add_json(branch);

    auto& commit = add(app_, "commit", "Save a running sandbox as a snapshot", "commit 3f2a tools:v2",
                       [this] { print_id(daemon().commit(id_, name_)); });
    add_json(add_word(add_id(commit), "NAME", name_, "NAME or NAME:TAG"));

    add_id(
        add(app_, "pause", "Put a sandbox on disk and free its memory", "pause 3f2a", [this] { daemon().pause(id_); }));
    add_id(add(app_, "resume", "Carry on with a paused sandbox", "resume 3f2a", [this] { daemon().resume(id_); }));
  }

  void declare_snapshot_commands() {
    auto& group = add_group(app_, "snapshot", "List, check, name and remove snapshots", "snapshot ls");
    const auto add_name = [this](CLI::App& command) -> CLI::App& {
      return add_word(command, "NAME", name_, "A name or an ID");
    };
    add_json(
        add(group, "ls", "List snapshots", "snapshot ls", [this] { report(daemon().list_snapshots(), format()); }));
    add_json(add_name(add(group, "inspect", "Describe a snapshot", "snapshot inspect base",
                          [this] { report(daemon().inspect_snapshot(name_), format()); })));
    add_name(add(group, "verify", "Read a whole snapshot and check it for damage", "snapshot verify base", [this] {
      daemon().verify_snapshot(name_);
      print(name_ + " is intact\n");
    }));
    auto& tag = add(group, "tag", "Give a snapshot another name", "snapshot tag base base:stable",
                    [this] { daemon().tag_snapshot(name_, new_name_); });
    add_word(add_name(tag), "NEW", new_name_, "NAME or NAME:TAG");
    add_words(add(group, "rm", "Remove snapshots; their sandboxes carry on", "snapshot rm base:stable",
                  [this] { for_each_word(&client::Client::remove_snapshot); }),
              "NAME", "Names or IDs");
    add_json(add(group, "gc", "Delete stored data that nothing uses", "snapshot gc",
                 [this] { report(daemon().collect_garbage(), format()); }));
  }

  void declare_pool_commands() {
    auto& group = add_group(app_, "pool", "Keep forks of a snapshot ready", "pool set base --min 4");
    auto& set = add(group, "set", "Make or resize a snapshot's warm pool", "pool set base --min 4", [this] {
      const auto pool = daemon().set_pool(name_, min_, max_);
      if (json_) report(pool, format());
    });
    add_word(set, "SNAPSHOT", name_, "A name or an ID");
    set.add_option("--min", min_, "How many forks to keep parked")->type_name("N")->required();
    set.add_option("--max", max_, "The most to keep parked (default: the same)")->type_name("N");
    add_json(set);
    add_json(add(group, "ls", "List warm pools", "pool ls", [this] { report(daemon().list_pools(), format()); }));
    add_word(add(group, "rm", "Remove a warm pool", "pool rm base", [this] { daemon().remove_pool(name_); }),
             "SNAPSHOT", name_, "As given to `pool set`");
  }

  CLI::App& add_group(CLI::App& parent, const char* name, const char* description, const char* example) {
    CLI::App& command = *parent.add_subcommand(name, description);
    command.footer(cat("Example:\n  forkctl ", example));
    add_socket(command);
    return command;
  }

  CLI::App& add(CLI::App& parent, const char* name, const char* description, const char* example,
                std::function<void()> action) {
    CLI::App& command = add_group(parent, name, description, example);
    actions_[&command] = std::move(action);
    return command;
  }

  static CLI::Option* add_text(CLI::App& command, const char* name, std::string& text, const char* description) {
    return command.add_option(name, text, description)->check(require_plain_text);
  }
  static CLI::App& add_word(CLI::App& command, const char* name, std::string& word, const char* description) {
    add_text(command, name, word, description)->type_name("")->required();
    return command;
  }
  void add_words(CLI::App& command, const char* name, const char* description) {
    command.add_option(name, words_, description)->type_name("")->check(require_plain_text)->required();
  }
  CLI::App& add_id(CLI::App& command) { return add_word(command, "ID", id_, "A sandbox's ID, or a prefix of it"); }
  void add_json(CLI::App& command) { command.add_flag("--json", json_, "Print JSON"); }
  void add_socket(CLI::App& command) {
    command.add_option("--socket", socket_, "The daemon's socket (default: $FORKD_SOCKET, or where forkd puts it)")
        ->type_name("PATH");
  }
  void add_labels(CLI::App& command, const char* description) {
    command.add_option("--label", labels_, description)
        ->type_name("K=V")
        ->allow_extra_args(false)
        ->check(require_plain_text);
  }
  void add_environment(CLI::App& command) {
    command.add_option("-e,--env", environment_, "Set a variable; K alone passes on its value here")
        ->type_name("K=V")
        ->allow_extra_args(false);
  }

  void add_exec_options(CLI::App& command, const char* detach_description) {
    auto* detach = command.add_flag("-d,--detach", detach_, detach_description);
    command.add_flag("-i,--interactive", interactive_, "Pass standard input on")->excludes(detach);
    command.add_flag("-t,--tty", tty_, "Give the command a terminal");
    add_environment(command);
    add_text(command, "-u,--user", user_, "A name or number, with an optional :GROUP")->type_name("USER");
    command.add_option("-w,--workdir", workdir_, "The folder to start in")->type_name("DIR");
    command.add_option("--timeout", timeout_, "Kill the command after this long, as in 30s, and exit with 124")
        ->type_name("TIME");
  }

  const CLI::App& chosen() const {
    const CLI::App* command = &app_;
    while (!command->get_subcommands().empty()) command = command->get_subcommands().front();
    return *command;
  }
  bool takes_command() const { return chosen().get_name() == "run" || chosen().get_name() == "exec"; }

  [[noreturn]] void fail_usage(std::string_view problem) const {
    std::string words;
    for (const CLI::App* command = &chosen(); command != nullptr; command = command->get_parent()) {
      words.insert(0, command->get_name() + " ");
    }
    fail(ErrorCode::invalid_argument, problem, "; see `", words, "--help`");
  }

  std::string socket_path() const { return socket_.empty() ? default_socket_path() : socket_; }
  Format format() const { return json_ ? Format::json : Format::text; }
  client::Client& daemon() {
    if (!daemon_) daemon_.emplace(socket_path());
    return *daemon_;
  }

  Labels labels() const {
    Labels parsed;
    for (const std::string& label : labels_) {
      const size_t equals = label.find('=');
      if (equals == 0 || equals == std::string::npos) fail_usage(cat("--label takes KEY=VALUE, not '", label, "'"));
      parsed[label.substr(0, equals)] = label.substr(equals + 1);
    }
    return parsed;
  }

  std::vector<std::string> environment() const {
    std::vector<std::string> variables;
    for (const std::string& variable : environment_) {
      if (variable.empty() || variable.starts_with('=')) fail_usage(cat("-e takes KEY=VALUE, not '", variable, "'"));
      if (variable.find('=') != std::string::npos) {
        variables.push_back(variable);
      } else if (const char* value = std::getenv(variable.c_str())) {
        variables.push_back(cat(variable, "=", value));
      }
    }
    return variables;
  }

  proto::SandboxOptions sandbox_options() const {
    proto::SandboxOptions options;
    for (const auto& [key, value] : labels()) (*options.mutable_labels())[key] = value;
    for (const std::string& variable : environment()) options.add_env(variable);
    return options;
  }

  proto::Command guest_command() const {
    proto::Command command = client::make_command(argv_);
    command.set_user(user_);
    command.set_workdir(workdir_);
    command.set_open_stdin(interactive_);
    command.set_detach(detach_);
    if (!timeout_.empty()) command.set_timeout_ms(parse_duration(timeout_).count());
    if (tty_) *command.mutable_terminal() = terminal_size();
    return command;
  }

  template <typename Message>
  void print_id(const Message& message) const {
    if (json_) {
      report(message, format());
    } else {
      print(message.id() + "\n");
    }
  }

  void print_ids(const std::vector<proto::Sandbox>& sandboxes, bool only_ids) const {
    if (json_ || !only_ids) {
      report(sandboxes, format());
    } else {
      for (const auto& sandbox : sandboxes) print_id(sandbox);
    }
  }

  // One that fails does not spare the rest.
  void for_each_word(void (client::Client::*call)(const std::string&)) {
    for (const std::string& word : words_) {
      try {
        (daemon().*call)(word);
      } catch (const Error& error) {
        if (error.code() == ErrorCode::unavailable) throw;
        print_error(error.what());
        status_ = exit_failed;
      }
    }
  }

  CLI::App app_{"Builds golden snapshots, and runs commands in microVMs forked from them.", "forkctl"};
  std::map<const CLI::App*, std::function<void()>> actions_;
  std::optional<client::Client> daemon_;
  int status_ = 0;

  std::string socket_, id_, name_, new_name_;
  std::vector<std::string> words_, labels_, environment_, argv_;
  bool json_ = false, quiet_ = false;
  uint32_t count_ = 1, min_ = 0, max_ = 0;

  builder::Options build_;
  std::string source_, memory_, disk_;
  bool probe_ = false;

  std::string user_, workdir_, timeout_;
  bool interactive_ = false, tty_ = false, detach_ = false;
};

}  // namespace

int run_command_line(std::vector<std::string> arguments) {
  return CommandLine().run(std::move(arguments));
}

}  // namespace forkd::forkctl
