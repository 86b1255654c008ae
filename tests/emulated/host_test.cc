#include <fcntl.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/socket.h>

#include <catch2/catch.hpp>
#include <csignal>
#include <filesystem>
#include <future>

#include "base/child.h"
#include "base/file.h"
#include "base/install_paths.h"
#include "base/proc_fields.h"
#include "base/random.h"
#include "base/unix_socket.h"
#include "tests/emulated/streams.h"
#include "tests/support/eventually.h"
#include "tests/support/skip.h"
#include "tests/support/temp_dir.h"

namespace forkd::test {
namespace {

using namespace std::chrono_literals;

// A program whose standard streams are files in memory.
class CapturedProgram {
 public:
  explicit CapturedProgram(const std::vector<std::string>& arguments, std::string_view input = "")
      : input_(make_sealed_file("input", input)),
        child_(arguments, {.descriptors = {{rewound(input_), 0}, {output_.get(), 1}, {errors_.get(), 2}},
                           .environment = {"FORKD_EMULATED_MEMORY=1G", "FORKD_PASSED=a b", "NOT_PASSED=c"}}) {}

  Child& child() { return child_; }
  std::string output() const { return read_file(cat("/proc/self/fd/", output_.get())); }
  std::string errors() const { return read_file(cat("/proc/self/fd/", errors_.get())); }

 private:
  static int rewound(const Fd& file) {
    check(::lseek(file.get(), 0, SEEK_SET), "rewind the input");
    return file.get();
  }

  Fd input_;
  Fd output_ = make_memory_file("output");
  Fd errors_ = make_memory_file("errors");
  Child child_;
};

class StandInDaemon : public CapturedProgram {
 public:
  // The comma is one that QEMU's options would misread.
  explicit StandInDaemon(const TempDir& folder)
      : CapturedProgram({sibling_program("stand-in-daemon"), folder / "state,1", folder / "run/socket", "--extra"}),
        socket_path_(folder / "run/socket") {}
  StandInDaemon(const StandInDaemon&) = delete;
  StandInDaemon& operator=(const StandInDaemon&) = delete;
  // Its QEMU would outlive a kill.
  ~StandInDaemon() {
    child().signal(SIGTERM);
    child().wait_for(hang_limit);
  }

  // Returns as soon as the socket exists, which is long before the host has booted.
  Fd connect(std::string_view request) {
    for (;;) {
      try {
        Fd socket = connect_unix(socket_path_);
        send_text(socket, request);
        return socket;
      } catch (const Error& error) {
        if (error.code() != ErrorCode::unavailable) throw;
        if (child().wait_for(10ms)) FAIL("the daemon has ended: " << errors());
      }
    }
  }

  std::string ask(std::string_view request) {
    const Fd socket = connect(request);
    ::shutdown(socket.get(), SHUT_WR);
    return receive_rest(socket);
  }

  void await_message(std::string_view text, size_t times = 1) {
    const auto count = [&] {
      const std::string all = errors();
      size_t found = 0;
      for (size_t at = 0; (at = all.find(text, at)) != std::string::npos; ++at) ++found;
      return found;
    };
    eventually([&] { return count() >= times || child().wait_for(0ms); });
    INFO(errors());
    REQUIRE(count() == times);
  }

  pid_t qemu() { return std::stoi(read_file(cat("/proc/", child().pid(), "/task/", child().pid(), "/children"))); }

 private:
  std::string socket_path_;
};

// Sends `blocks` MiB through the daemon's echo, reading at the same time.
bool echoes(const Fd& socket, size_t blocks) {
  const std::string block = random_bytes(mib);
  auto sender = std::async(std::launch::async, [&] {
    for (size_t i = 0; i < blocks; ++i) send_text(socket, block);
    ::shutdown(socket.get(), SHUT_WR);
  });
  size_t intact = 0;
  for (std::string part; !(part = receive_text(socket, mib)).empty();) intact += part == block ? 1 : blocks + 1;
  sender.get();
  return intact == blocks;
}

TEST_CASE("a command on the emulated host has our streams, folder, files and status, and real KVM") {
  const TempDir folder;
  replace_file(folder / "given", "from outside\n");
  const std::string input = random_bytes(2 * mib);
  const char* script = R"(
    cat
    exec >&2
    pwd
    cat given
    echo "$FORKD_PASSED,$NOT_PASSED"
    (echo changed > given) 2> /dev/null
    touch /etc/forkd-test 2>&1 | grep -o Read-only
    "$0" [inside] > /tmp/report || cat /tmp/report
    sleep 1000 &
    exit 42)";
  CapturedProgram host({"env", "--chdir", folder.path(), "LANG=C", sibling_program("forkd-emulated-host"), "sh", "-c",
                        script, sibling_program("emulated_host_test")},
                       input);
  CHECK(host.child().wait() == 42);
  CHECK(host.errors() == std::filesystem::canonical(folder.path()).native() + "\nfrom outside\na b,\nRead-only\n");
  CHECK((host.output() == input));
  CHECK(read_file(folder / "given") == "from outside\n");
}

TEST_CASE("a missing command is named, with status 127") {
  CapturedProgram host({sibling_program("forkd-emulated-host"), "no-such-command"});
  CHECK(host.child().wait() == 127);
  CHECK_THAT(host.errors(), Catch::Contains("no-such-command"));
}

TEST_CASE("an emulated host that dies is reported with its last words") {
  CapturedProgram host({sibling_program("forkd-emulated-host"), "sh", "-c",
                        "test $(uname -n) = emulated-host && echo '<0>last words' > /dev/kmsg && busybox poweroff -f"});
  CHECK(host.child().wait() == 125);
  CHECK_THAT(host.errors(), Catch::Contains("stopped unexpectedly") && Catch::Contains("last words"));
}

TEST_CASE("a daemon on the emulated host is relayed, and its state outlives a stop and a kill") {
  std::signal(SIGPIPE, SIG_IGN);
  const TempDir folder;

  StandInDaemon first(folder);
  CHECK(first.ask("eearly") == "early");
  const std::string tsc_khz = first.ask("k");
  CHECK(tsc_khz + "\n" == read_file(folder / "state,1/emulated-host.tsc-khz"));

  // The slack is for the emulated clock, which is set over a link with some delay.
  const uint64_t slack_ns = 500'000'000;
  const uint64_t before = unix_time_ns();
  const uint64_t inner_time = std::stoull(first.ask("t"));
  CHECK(inner_time + slack_ns >= before);
  CHECK(inner_time <= unix_time_ns() + slack_ns);

  const Fd stalled = first.connect("e");
  auto stalled_writer = std::async(std::launch::async, [&] { send_text(stalled, std::string(32 * mib, 'x')); });
  CHECK(echoes(first.connect("e"), 8));

  StandInDaemon rival(folder);
  CHECK(rival.child().wait() == 1);
  CHECK_THAT(rival.errors(), Catch::Contains("another forkd is using"));

  first.ask("wwritten");
  first.child().signal(SIGTERM);
  CHECK(first.child().wait() == 7);
  CHECK_THROWS(stalled_writer.get());
  CHECK_THAT(first.errors(), Catch::Contains("serving with --extra\n"));
  CHECK_FALSE(std::filesystem::exists(folder / "run/socket"));

  StandInDaemon second(folder);
  CHECK(second.ask("r") == "written, then stopped");
  CHECK(second.ask("k") == tsc_khz);
  second.ask("s");
  second.child().signal(SIGKILL);
  second.child().wait();

  // It gets the disk once the second one's host has stopped by itself.
  StandInDaemon third(folder);
  CHECK(third.ask("r") == "paused, then stopped");
  third.ask("wsynced");
  ::kill(third.qemu(), SIGKILL);
  CHECK(third.child().wait() == 1);

  // As at a logout, which signals every process.
  StandInDaemon fourth(folder);
  CHECK(fourth.ask("r") == "synced");
  for (const int number : {SIGTERM, SIGHUP}) ::kill(fourth.qemu(), number);
  for (const int number : {SIGTERM, SIGHUP}) fourth.child().signal(number);
  CHECK(fourth.child().wait() == 7);
}

TEST_CASE("a daemon on the emulated host has only its own files, and keeps its sandboxes until it is forced") {
  const TempDir folder;
  replace_file(folder / "private", "secret");
  StandInDaemon daemon(folder);
  CHECK(daemon.ask("f/etc/forkd.toml") == "its settings");
  CHECK(daemon.ask("f" + folder / "private") == "");
  CHECK(daemon.ask("f/etc/passwd") == "");
  CHECK_THAT(daemon.ask("f/proc/self/environ"), Catch::Contains("TMPDIR") && !Catch::Contains("FORKD_PASSED"));

  const std::string qemu = cat("/proc/", daemon.qemu()), status = read_file(qemu + "/status");
  CHECK(proc_field(status, "Seccomp_filters") == proc_field(read_file("/proc/self/status"), "Seccomp_filters") + 2);
  CHECK_THAT(status, Catch::Contains("CapPrm:\t0000000000000000\n"));
  CHECK(read_file(qemu + "/environ") == "");
  CHECK_THAT(read_file(qemu + "/maps"), Catch::Contains("memfd:plugin"));

  daemon.ask("s");
  const std::string sandbox_status = cat("f/proc/", daemon.ask("f/run/sandbox"), "/status");
  daemon.ask("x");
  daemon.await_message("serving with", 2);
  CHECK_THAT(daemon.ask(sandbox_status), Catch::Contains("sleeping"));

  daemon.ask("c/run/cannot-save");
  daemon.child().signal(SIGTERM);
  daemon.await_message("serving with", 3);
  daemon.await_message("left sandboxes running", 2);
  CHECK_THAT(daemon.ask(sandbox_status), Catch::Contains("sleeping"));

  daemon.ask("c/run/slow");
  daemon.child().signal(SIGTERM);
  daemon.await_message("another SIGTERM", 2);
  daemon.child().signal(SIGINT);
  CHECK(daemon.child().wait() == 128 + SIGKILL);
}

TEST_CASE("a daemon on the emulated host sees the room around its disk, and waits when that is gone") {
  constexpr uint64_t outer_bytes = 256 * mib;
  std::signal(SIGPIPE, SIG_IGN);
  const TempDir folder;
  if (::unshare(CLONE_NEWNS) != 0) {
    report_skip("a small file system can be mounted only by root");
    return;
  }
  check(::mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr), "detach from the host's mounts");
  check(::mount("small", folder.path().c_str(), "tmpfs", 0, cat("size=", outer_bytes).c_str()), "mount a file system");
  const std::unique_ptr<const char, int (*)(const char*)> unmount(
      folder.path().c_str(), [](const char* path) { return ::umount2(path, MNT_DETACH); });

  StandInDaemon daemon(folder);
  const auto room = [&] { return std::stoull(daemon.ask("d")); };
  CHECK(room() < outer_bytes);
  CHECK(room() > outer_bytes * 3 / 4);
  const Fd filler = open_file(folder / "filler", O_WRONLY | O_CREAT);
  const auto fill = [&](uint64_t bytes) {
    check(::fallocate(filler.get(), 0, 0, static_cast<off_t>(bytes)), "fill the file system");
  };
  daemon.ask("wearly");
  fill(outer_bytes / 2);
  CHECK(eventually([&] { return room() < outer_bytes / 2; }));

  // The stop appends to a block that the daemon has, so it writes to the journal however little room it sees.
  fill(file_size(filler.get()) + std::filesystem::space(folder.path()).available);
  daemon.child().signal(SIGTERM);
  daemon.await_message("the host stands still");
  check(::ftruncate(filler.get(), 0), "empty the file system");
  CHECK(daemon.child().wait() == 7);
  CHECK(StandInDaemon(folder).ask("r") == "early, then stopped");
}

TEST_CASE("a daemon on the emulated host echoes 200 MiB, and serves 500 clients at once", "[.long]") {
  const TempDir folder;
  StandInDaemon daemon(folder);
  CHECK(echoes(daemon.connect("e"), 200));

  std::vector<Fd> clients;
  for (int i = 0; i < 500; ++i) clients.push_back(daemon.connect(cat("e", i)));
  for (const Fd& client : clients) ::shutdown(client.get(), SHUT_WR);
  for (size_t i = 0; i < clients.size(); ++i) CHECK(receive_rest(clients[i]) == cat(i));
}

}  // namespace
}  // namespace forkd::test
