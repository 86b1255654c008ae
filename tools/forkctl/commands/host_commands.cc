#include "tools/forkctl/commands/commands.h"
#include "tools/forkctl/commands/top.h"
#include "tools/forkctl/doctor/doctor.h"
#include "tools/forkctl/output/terminal.h"

namespace forkd::forkctl {
namespace {

struct HostArguments {
  std::string tenant;
  std::vector<std::string> key_ids;
  bool once = false;
  bool self_test = false;
  SelfTestOptions self_test_options;
};

[[noreturn]] void print_events(CommandLine& line) {
  const uint64_t listener = line.daemon().listen_to_events();
  for (;;) report(line.daemon().next_event(listener), line.format());
}

void declare_doctor(CommandLine& line, HostArguments& given) {
  SelfTestOptions& options = given.self_test_options;
  Command doctor = line.root().add(
      "doctor", "Say what this host can do, and how to mend what it cannot", "doctor --self-test --snapshot base", [&] {
        line.set_status(given.self_test ? run_self_test(line.daemon(), options, line.format())
                                        : run_doctor(line.socket_path(), line.format()));
      });
  const Option self_test =
      doctor.json().flag("--self-test", given.self_test, "Instead, check that the running daemon's forks are correct");
  const Option snapshot =
      doctor.option("--snapshot", "NAME", options.snapshot, "The Linux snapshot to check with (default: build one)")
          .plain_text()
          .needs(self_test);
  doctor.flag("--no-linux", options.no_linux, "Check only with the probe guest").needs(self_test).excludes(snapshot);
}

void declare_key_group(CommandLine& line, HostArguments& given) {
  Command group = line.root().add("key", "Make, list and remove the API keys of tenants", "key create acme");
  group
      .add("create", "Make a key and print it, which happens only this once", "key create acme",
           [&] {
             const proto::Key key = line.daemon().create_key(given.tenant);
             line.format() == Format::json ? report(key, Format::json) : print(key.secret() + "\n");
           })
      .word("TENANT", given.tenant, "Whom the key acts for")
      .json();
  group.add("ls", "List keys", "key ls", [&] { report(line.daemon().list_keys(), line.format()); }).json();
  group
      .add("rm", "Remove keys; they stop working at once", "key rm 5be2a7c0913d4f68",
           [&] { line.for_each(given.key_ids, &client::Client::remove_key); })
      .words("ID", given.key_ids, "As `key ls` shows them");
}

}  // namespace

void declare_host_commands(CommandLine& line) {
  auto& given = line.make<HostArguments>();
  Command root = line.root();
  declare_doctor(line, given);
  root.add("status", "Show the daemon's capacity; exits 0 once it is ready", "status --json",
           [&] { report(line.daemon().status(), line.format()); })
      .json();
  root.add("top", "Show the host's load and the busiest sandboxes, every two seconds", "top --once",
           [&] { run_top(line.daemon(), given.once, line.format()); })
      .json()
      .flag("--once", given.once, "Show it once, as happens without a terminal");
  root.add("events", "Print what becomes of sandboxes, as it happens", "events --json", [&] { print_events(line); })
      .json();
  declare_key_group(line, given);
}

}  // namespace forkd::forkctl
