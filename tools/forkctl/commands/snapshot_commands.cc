#include "client/snapshot_history.h"
#include "tools/builder/layers.h"
#include "tools/forkctl/commands/commands.h"
#include "tools/forkctl/output/terminal.h"

namespace forkd::forkctl {
namespace {

struct SnapshotArguments {
  std::string name, new_name;
  std::vector<std::string> names;
  bool all = false;
  uint32_t min = 0, max = 0;
};

void declare_snapshot_group(CommandLine& line, SnapshotArguments& given) {
  constexpr const char* name_or_id = "A name or an ID";
  Command group = line.root().add("snapshot", "List, check, name, publish and remove snapshots", "snapshot ls");
  group
      .add("ls", "List snapshots", "snapshot ls",
           [&] {
             report(given.all ? client::list_all_snapshots(line.daemon().connection()) : line.daemon().list_snapshots(),
                    line.format());
           })
      .json()
      .flag("-a,--all", given.all, "Also the steps that builds have cached");
  group
      .add("inspect", "Describe a snapshot", "snapshot inspect base",
           [&] { report(line.daemon().inspect_snapshot(given.name), line.format()); })
      .word("NAME", given.name, name_or_id)
      .json();
  group
      .add("verify", "Read a whole snapshot and check it for damage", "snapshot verify base",
           [&] {
             line.daemon().verify_snapshot(given.name);
             print(given.name + " is intact\n");
           })
      .word("NAME", given.name, name_or_id);
  group
      .add("tag", "Give a snapshot another name", "snapshot tag base base:stable",
           [&] { line.daemon().tag_snapshot(given.name, given.new_name); })
      .word("NAME", given.name, name_or_id)
      .word("NEW", given.new_name, "NAME or NAME:TAG");
  group
      .add("rollback", "Point a name at the snapshot that it had before", "snapshot rollback base",
           [&] { line.print_id(client::rollback_snapshot(line.daemon().connection(), given.name)); })
      .word("NAME", given.name, "NAME or NAME:TAG")
      .json();
  declare_rebake_command(line, group);
  group
      .add("rm", "Remove snapshots; their sandboxes carry on", "snapshot rm base:stable",
           [&] { line.for_each(given.names, &client::Client::remove_snapshot); })
      .words("NAME", given.names, "Names or IDs");
  group
      .add("gc", "Delete stored data that nothing uses", "snapshot gc",
           [&] { report(line.daemon().collect_garbage(), line.format()); })
      .json();
  group.add("prune", "Remove the steps that builds have cached", "snapshot prune",
            [&] { print(cat("Removed ", builder::clear_build_cache(line.daemon()), " cached steps\n")); });
  declare_publish_commands(line, group);
}

void declare_pool_group(CommandLine& line, SnapshotArguments& given) {
  Command group = line.root().add("pool", "Keep forks of a snapshot ready", "pool set base --min 4");
  Command set = group.add("set", "Make or resize a snapshot's warm pool", "pool set base --min 4 --max 64", [&] {
    const auto pool = line.daemon().set_pool(given.name, given.min, given.max);
    if (line.format() == Format::json) report(pool, Format::json);
  });
  set.word("SNAPSHOT", given.name, "A name or an ID");
  set.option("--min", "N", given.min, "How many forks to keep parked for each sharing group; 0 alone means no pool")
      .required();
  set.option("--max", "N", given.max, "How many to park when demand is high (default: the same)");
  set.json();
  group
      .add("ls", "List warm pools, also automatic ones", "pool ls",
           [&] { report(line.daemon().list_pools(), line.format()); })
      .json();
  group
      .add("rm", "Leave a snapshot's pool to the daemon again", "pool rm base",
           [&] { line.daemon().remove_pool(given.name); })
      .word("SNAPSHOT", given.name, "As given to `pool set`");
}

}  // namespace

void declare_snapshot_commands(CommandLine& line) {
  auto& given = line.make<SnapshotArguments>();
  declare_build_command(line);
  declare_snapshot_group(line, given);
  declare_pool_group(line, given);
}

}  // namespace forkd::forkctl
