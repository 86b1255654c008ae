#include "base/units.h"
#include "tools/builder/builder.h"
#include "tools/forkctl/commands.h"
#include "tools/forkctl/terminal.h"

namespace forkd::forkctl {
namespace {

struct SnapshotArguments {
  std::string name, new_name, source, memory, disk;
  std::vector<std::string> names;
  builder::Options build;
  bool probe = false;
  uint32_t min = 0, max = 0;
};

void build_snapshot(CommandLine& line, SnapshotArguments& given) {
  if (!given.memory.empty()) given.build.memory_bytes = parse_size(given.memory);
  if (!given.disk.empty()) given.build.disk_bytes = parse_size(given.disk);
  given.build.progress = print_note;
  const auto snapshot = given.probe ? builder::build_probe(line.daemon(), given.name, given.build)
                                    : builder::build_linux(line.daemon(), given.name, given.source, given.build);
  print_note(cat("Built ", given.name, ", which takes ", format_size(snapshot.stored_bytes()), " on disk"));
  line.print_id(snapshot);
}

void declare_build(CommandLine& line, SnapshotArguments& given) {
  builder::Options& options = given.build;
  Command build = line.root().add("build", "Boot an image and freeze it as a golden snapshot",
                                  "build tools --from rootfs.tar.gz --memory 1G", [&] { build_snapshot(line, given); });
  build.word("NAME", given.name, "NAME or NAME:TAG");
  const Option from =
      build
          .option("--from", "SOURCE", given.source,
                  "A container image or a root file system: PATH[:NAME] or docker://REFERENCE (default: Debian 12)")
          .not_empty();
  const Option probe =
      build.flag("--probe", given.probe, "The tiny guest that benchmarks use, in place of Linux").excludes(from);
  build.option("--memory", "SIZE", given.memory, "The guest's memory (default: 512M; 256M with --probe)");
  build.option("--vcpus", "N", options.vcpus, "The guest's CPUs (default: 1)");
  build.option("--disk", "SIZE", given.disk, "The guest's disk (default: 4G; 16M with --probe)");
  const Option kernel =
      build.option("--kernel", "FILE", options.kernel, "Another kernel, as an ELF file or a bzImage").excludes(probe);
  build.option("--modules", "DIR", options.modules, "That kernel's lib/modules/RELEASE").needs(kernel);
  build.option("--kernel-args", "TEXT", options.kernel_arguments, "Added to the kernel's command line").plain_text();
  build.flag("--no-cache", options.remake_default_image, "Make the Debian image afresh, with today's packages");
  build.json();
}

void declare_snapshot_group(CommandLine& line, SnapshotArguments& given) {
  constexpr const char* name_or_id = "A name or an ID";
  Command group = line.root().add("snapshot", "List, check, name, publish and remove snapshots", "snapshot ls");
  group.add("ls", "List snapshots", "snapshot ls", [&] { report(line.daemon().list_snapshots(), line.format()); })
      .json();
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
      .add("rm", "Remove snapshots; their sandboxes carry on", "snapshot rm base:stable",
           [&] { line.for_each(given.names, &client::Client::remove_snapshot); })
      .words("NAME", given.names, "Names or IDs");
  group
      .add("gc", "Delete stored data that nothing uses", "snapshot gc",
           [&] { report(line.daemon().collect_garbage(), line.format()); })
      .json();
  declare_publish_commands(line, group);
}

void declare_pool_group(CommandLine& line, SnapshotArguments& given) {
  Command group = line.root().add("pool", "Keep forks of a snapshot ready", "pool set base --min 4");
  Command set = group.add("set", "Make or resize a snapshot's warm pool", "pool set base --min 4 --max 64", [&] {
    const auto pool = line.daemon().set_pool(given.name, given.min, given.max);
    if (line.format() == Format::json) report(pool, Format::json);
  });
  set.word("SNAPSHOT", given.name, "A name or an ID");
  set.option("--min", "N", given.min, "How many forks to keep parked").required();
  set.option("--max", "N", given.max, "How many to park when demand is high (default: the same)");
  set.json();
  group.add("ls", "List warm pools", "pool ls", [&] { report(line.daemon().list_pools(), line.format()); }).json();
  group.add("rm", "Remove a warm pool", "pool rm base", [&] { line.daemon().remove_pool(given.name); })
      .word("SNAPSHOT", given.name, "As given to `pool set`");
}

}  // namespace

void declare_snapshot_commands(CommandLine& line) {
  auto& given = line.make<SnapshotArguments>();
  declare_build(line, given);
  declare_snapshot_group(line, given);
  declare_pool_group(line, given);
}

}  // namespace forkd::forkctl
