#include <unistd.h>

#include <boost/json/parse.hpp>
#include <catch2/catch.hpp>
#include <csignal>
#include <filesystem>
#include <thread>

#include "base/file.h"
#include "base/install_paths.h"
#include "bench/own_daemon.h"
#include "tests/support/temp_dir.h"
#include "tools/builder/builder.h"

namespace forkd::test {
namespace {

// The real forkd-bench, with an objective that only a refusal can miss.
class Planner {
 public:
  Planner(std::vector<std::string> flags, const TempDir& folder) : process_(start(std::move(flags), folder)) {}

  Child& process() { return process_; }
  std::string errors() const { return read_file(cat("/proc/self/fd/", errors_.get())); }
  boost::json::value report() {
    const int status = process_.wait();
    INFO(errors());
    REQUIRE(status == 0);
    return boost::json::parse(read_file(cat("/proc/self/fd/", output_.get())));
  }

 private:
  Child start(std::vector<std::string> flags, const TempDir& folder) const {
    flags.insert(flags.begin(), {sibling_program("forkd-bench"), "plan", "--json", "--objective", "p50=30s",
                                 "--warm-up", "0", "--steps", "2", "--out", folder / "out"});
    return {flags,
            {.descriptors = {{output_.get(), STDOUT_FILENO}, {errors_.get(), STDERR_FILENO}},
             .environment = {"TMPDIR=" + folder.path()}}};
  }

  Fd output_ = make_memory_file("output");
  Fd errors_ = make_memory_file("errors");
  Child process_;
};

template <typename Condition>
bool comes_true(Condition condition) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(30);
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  return true;
}

TEST_CASE("A plan on its own daemon leaves only its report, whose settings forkd loads") {
  const TempDir folder;
  Planner planner({"--snapshot", "probe=3,probe-128M", "--rate", "20", "--duration", "100ms", "--lifetime", "200ms",
                   "--idle", "50ms", "--target-cpus", "8", "--target-memory", "64G", "--", "write", "0", "256", "1"},
                  folder);
  const auto report = planner.report();
  CHECK(report.at("steps").as_array().size() == 4);
  CHECK(report.at_pointer("/steps/0/failures") == 0);
  CHECK(report.at_pointer("/steps/2/phase") == "check");
  CHECK(report.at_pointer("/steps/2/rate") == 32);
  CHECK(report.at_pointer("/steps/3/rate") == 48);
  CHECK(report.at_pointer("/costs/private_bytes_each").as_int64() >= 256 * 4096);
  CHECK(report.at_pointer("/estimate/host/cpus") == 8);
  CHECK(std::distance(std::filesystem::directory_iterator(folder.path()), {}) == 1);
  for (const char* name : {"plan.txt", "plan.json", "plan.csv", "plan.html"}) {
    CHECK_FALSE(read_file(folder / "out/" + name).empty());
  }

  bench::OwnDaemon daemon;
  daemon.start({"--config", daemon.write_config(report.at_pointer("/estimate/settings").as_string().c_str())});
  daemon.start({"--config", folder / "out/forkd.toml"});
  CHECK_THAT(read_file(folder / "out/forkd.toml"),
             Catch::Contains(cat("sandboxes = ", daemon.connect().status().max_sandboxes(), "\n")));
}

TEST_CASE("A running daemon is left as it was found") {
  const TempDir folder;
  bench::OwnDaemon daemon;
  daemon.start();
  client::Client client = daemon.connect();
  builder::build_probe(client, "one");
  builder::build_probe(client, "two");
  client.set_pool("one", 1, 77);
  const std::string bystander = client.create("one").id();
  const auto flags = [&](std::vector<std::string> more) {
    more.insert(more.begin(), {"--socket", daemon.socket_path(), "--snapshot", "one,two"});
    return more;
  };

  SECTION("After a run that a guard stops") {
    const auto report = Planner(flags({"--max-sandboxes", "1", "--lifetime", "1h", "--", "ping"}), folder).report();
    CHECK(report.at_pointer("/limit/resource") == "max_sandboxes");
    CHECK(report.at_pointer("/steps/0/verdict") == "stopped");
  }
  SECTION("After Ctrl-C") {
    Planner planner(flags({"--rate", "20", "--lifetime", "1s", "--duration", "1h", "--", "ping"}), folder);
    REQUIRE(comes_true([&] { return client.status().sandboxes() > 10; }));
    CHECK(client.list_pools().size() == 2);
    planner.process().signal(SIGINT);
    CHECK(planner.process().wait() == 1);
    CHECK_THAT(planner.errors(), Catch::Contains("interrupted"));
  }
  SECTION("After a workload that fails") {
    Planner planner(flags({"--", "no-such-verb"}), folder);
    CHECK(planner.process().wait() == 1);
    CHECK_THAT(planner.errors(), Catch::Contains("status 127: probe: no such command"));
  }

  const auto sandboxes = client.list_sandboxes();
  REQUIRE(sandboxes.size() == 1);
  CHECK(sandboxes[0].id() == bystander);
  const auto pools = client.list_pools();
  REQUIRE(pools.size() == 1);
  CHECK(pools[0].min() == 1);
  CHECK(pools[0].max() == 77);
}

}  // namespace
}  // namespace forkd::test
