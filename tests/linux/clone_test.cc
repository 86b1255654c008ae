#include <catch2/catch.hpp>
#include <future>

#include "base/file.h"
#include "base/install_paths.h"
#include "tests/linux/fixture.h"

namespace forkd::test {
namespace {

void check_clones_at_once(size_t count) {
  const Guest parent(one_vcpu_golden());
  const std::string first_answer = parent.tool("hold", "inherited", 1, 1);
  const std::string pid = first_answer.substr(0, first_answer.find(' '));
  parent.shell("echo parent >/tmp/same; sync");
  const Commit commit(parent);

  std::vector<Guest> clones;
  while (clones.size() < count) clones.emplace_back(commit.name());
  const auto in_all_at_once = [&](const std::string& script) {
    std::vector<std::future<std::string>> running;
    for (const Guest& clone : clones) {
      running.push_back(
          std::async(std::launch::async, [&] { return clone.shell(cat("me=", clone.id(), ";", script)); }));
    }
    std::vector<std::string> outputs;
    for (auto& one : running) outputs.push_back(one.get());
    return outputs;
  };

  // The resident counts its answers, so one that clones shared would count past two.
  const auto inherited = in_all_at_once(
      "tool ask inherited; echo $me >/tmp/same; : >/tmp/file-$me;"
      "tool hold resident-$me 0 0 >/dev/null; sync");
  const auto seen = in_all_at_once(
      "grep -aho 'resident-[0-9a-f]\\+' /proc/[0-9]*/cmdline;"
      "echo 3 >/proc/sys/vm/drop_caches; read -r same </tmp/same; echo $same /tmp/file-*");
  for (size_t index = 0; index < count; ++index) {
    const std::string& id = clones[index].id();
    CHECK(inherited[index] == pid + " 2");
    CHECK(seen[index] == cat("resident-", id, "\n", id, " /tmp/file-", id));
  }
  CHECK(parent.shell("echo 3 >/proc/sys/vm/drop_caches; cat /tmp/same; ls /tmp") == "parent\nsame");
  CHECK(parent.tool("ask", "inherited") == pid + " 2");
}

TEST_CASE("clones run at once, each with its own files and processes") {
  check_clones_at_once(6);
}

TEST_CASE("20 clones run at once, each with its own files and processes", "[.long]") {
  check_clones_at_once(20);
}

TEST_CASE("a clone of a golden snapshot with two vCPUs runs on both") {
  const Guest guest(two_vcpu_golden());
  CHECK(guest.output({"nproc"}) == "2");
  // Field 39 is the CPU that the process is on.
  CHECK(guest.shell("for cpu in 0 1; do taskset -c $cpu cut -d ' ' -f 39 /proc/self/stat; done") == "0\n1");
  CHECK_NOTHROW(guest.shell("taskset -c 0 tool emit 4 1 | taskset -c 1 tool expect 4 1"));
  CHECK(guest.kernel_complaints() == "");
}

TEST_CASE("the stock kernel boots both as a bzImage and as an ELF file") {
  const std::string release = read_file(shared_file("kernel/release"));
  CHECK(Guest(one_vcpu_golden()).run({"uname", "-r"}).out == release);
  CHECK(Guest(two_vcpu_golden()).run({"uname", "-r"}).out == release);
}

}  // namespace
}  // namespace forkd::test
