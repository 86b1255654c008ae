#include <sys/ptrace.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/user.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <catch2/catch.hpp>
#include <csignal>
#include <filesystem>

#include "base/file.h"
#include "proto/api.pb.h"
#include "snapshot/store/record.h"
#include "tests/snapshot/contents.h"

namespace forkd::test {

using namespace snapshot;

namespace {

// A closed store with one snapshot, "base".
struct Published {
  Published() {
    Store store(state.path());
    const Made made = make_root(store, memory, disk, 32);
    store.tag(made.snapshot, "base");
    id = made.snapshot->id();
  }

  TempDir state;
  Seeds memory = run_of(0, 20, 1);
  Seeds disk = run_of(0, 20, 3);
  std::string id;
};

// `damage` is a regular expression for what the error says about the file.
void check_damage_is_found(const Published& published, const std::string& file, const std::string& damage) {
  Store store(published.state.path());
  const auto found = error_of([&] { store.verify("base"); }).value_or(Error(ErrorCode::internal, "no error"));
  CHECK(found.code() == ErrorCode::damaged);
  const std::string named = cat("snapshot ", published.id, " is damaged: ");
  for (const std::string& text : {std::string(found.what()), store.list().at(0).problem()}) {
    CHECK_THAT(text, Catch::Contains(named) && Catch::Contains(file) && Catch::Matches(cat(".*(", damage, ").*")));
  }
  // Damage that no read meets is harmless. Any other is an error, and never a wrong page.
  bool right = true;
  const auto error = error_of([&] { right = holds(*store.resolve("base"), published.memory, published.disk); });
  CHECK(right);
  if (error) CHECK(error->code() == ErrorCode::damaged);
}

// Makes writes fail as they do on a full disk, once a file has this size.
class FileSizeLimit {
 public:
  explicit FileSizeLimit(uint64_t bytes) : handler_(std::signal(SIGXFSZ, SIG_IGN)) {
    ::getrlimit(RLIMIT_FSIZE, &before_);
    const rlimit limit{bytes, before_.rlim_max};
    check(::setrlimit(RLIMIT_FSIZE, &limit), "limit the size of files");
  }
  FileSizeLimit(const FileSizeLimit&) = delete;
  FileSizeLimit& operator=(const FileSizeLimit&) = delete;
  ~FileSizeLimit() {
    ::setrlimit(RLIMIT_FSIZE, &before_);
    std::signal(SIGXFSZ, handler_);
  }

 private:
  sighandler_t handler_;
  rlimit before_{};
};

// How many of these a thread makes depends on timing, and none of them touches a file.
bool is_incidental(uint64_t call) {
  constexpr auto calls = std::to_array<uint64_t>({SYS_futex, SYS_brk, SYS_mmap, SYS_munmap, SYS_mprotect, SYS_madvise});
  return std::ranges::count(calls, call) != 0;
}

int wait_for_change(pid_t pid) {
  int status = 0;
  check(retry_interrupted([&] { return ::waitpid(pid, &status, 0); }), "wait for a traced process");
  return status;
}

// Runs `action` in a new process, and kills that once it has made so many system calls. False if it ends before.
bool kill_after_calls(int calls, const std::function<void()>& action) {
  const pid_t pid = check(::fork(), "fork");
  if (pid == 0) {
    if (::ptrace(PTRACE_TRACEME, 0, nullptr, nullptr) != 0) ::_exit(errno);
    ::raise(SIGSTOP);
    try {
      action();
    } catch (...) {
      ::_exit(1);
    }
    ::_exit(0);
  }
  if (const int status = wait_for_change(pid); !WIFSTOPPED(status)) fail_errno(WEXITSTATUS(status), "use ptrace");
  check(::ptrace(PTRACE_SETOPTIONS, pid, nullptr, long{PTRACE_O_EXITKILL}), "set up tracing");

  // It stops on its way into each call, and again on its way out.
  for (bool entering = true; calls != 0; entering = !entering) {
    check(::ptrace(PTRACE_SYSCALL, pid, nullptr, nullptr), "step to a system call");
    const int status = wait_for_change(pid);
    if (WIFEXITED(status) && WEXITSTATUS(status) == 0) return false;
    if (!WIFSTOPPED(status) || WSTOPSIG(status) != SIGTRAP) fail(ErrorCode::internal, "wait status ", status);
    user_regs_struct registers{};
    check(::ptrace(PTRACE_GETREGS, pid, nullptr, &registers), "read a traced process's registers");
    if (!entering && !is_incidental(registers.orig_rax)) --calls;
  }
  ::kill(pid, SIGKILL);
  wait_for_change(pid);
  return true;
}

}  // namespace

TEST_CASE("a flipped byte, a cut or the loss of any file names the snapshot and never gives a wrong page") {
  const Published published;
  const std::string file = published.id + GENERATE(as<std::string>(), ".manifest", ".memory-index", ".disk-index",
                                                   ".memory-layer", ".disk-layer");
  const std::string path = data_path(published.state, file);
  const std::string whole = read_file(path);
  CAPTURE(file);

  for (size_t at = 0; at < whole.size(); at += at < 256 ? 1 : 37) {
    CAPTURE(at);
    flip_byte(path, at);
    check_damage_is_found(published, file, "fails its checksum|does not start with|where its header says");
    flip_byte(path, at);
  }
  for (const size_t size : {size_t{0}, size_t{20}, whole.size() / 2, whole.size() - 1, whole.size() + 1}) {
    CAPTURE(size);
    std::filesystem::resize_file(path, size);
    check_damage_is_found(published, file, "is cut short|has grown|where its header says");
    write_file(path, whole);
  }
  std::filesystem::remove(path);
  check_damage_is_found(published, file, "is missing");

  replace_file(path, whole);
  CHECK(holds(*Store(published.state.path()).resolve("base"), published.memory, published.disk));

  std::filesystem::remove(path);
  Store store(published.state.path());
  store.remove("base");
  CHECK(data_files(store, published.state).empty());
}

TEST_CASE("a damaged disk chunk fails the read, and a commit that must copy a damaged chunk") {
  const Published published;
  Store store(published.state.path());
  const auto snapshot = store.resolve("base");
  flip_byte(data_path(published.state, published.id + ".disk-layer"), 100);
  CHECK(refuses(ErrorCode::damaged, published.id + " is damaged: disk block 0", [&] { read_disk(*snapshot); }));
  flip_page(published.state, *snapshot, 0);
  CHECK(refuses(ErrorCode::damaged, published.id, [&] { SnapshotWriter::repack(store, snapshot, describe(32)); }));
  CHECK(data_files(store, published.state).size() == 5);
}

TEST_CASE("a snapshot of a newer format is refused and left alone") {
  const Published published;
  write_checked_file(data_path(published.state, manifest_name(published.id)), {manifest_file.magic, format_version + 1},
                     "from the future");
  Store store(published.state.path());
  CHECK(refuses(ErrorCode::unsupported, "upgrade forkd", [&] { store.resolve("base"); }));
  CHECK_THAT(store.inspect("base").problem(), Catch::Contains("format version"));
  CHECK(data_files(store, published.state).size() == 5);
}

TEST_CASE("a damaged name costs no snapshot, and can be pointed at its snapshot again") {
  const Published published;
  flip_byte(published.state / "snapshots/refs/base:latest.name", 30);
  Store store(published.state.path());
  CHECK(refuses(ErrorCode::damaged, "base:latest", [&] { store.resolve("base"); }));
  const auto listed = store.list();
  REQUIRE(listed.size() == 2);
  CHECK_THAT(listed[0].problem(), Catch::Contains("checksum"));
  store.tag(store.resolve(listed[1].id()), "base");
  CHECK(holds(*store.resolve("base"), published.memory, published.disk));
}

TEST_CASE("a flipped byte or a cut anywhere in a name or a pin is reported, and costs no snapshot") {
  const Published published;
  const bool is_pin = GENERATE(false, true);
  if (is_pin) {
    Store store(published.state.path());
    store.pin("paused", store.resolve("base"), "record");
    store.remove("base");
  }
  const std::string key = is_pin ? "paused" : "base:latest";
  const std::string path = published.state / cat("snapshots/refs/", key, is_pin ? ".pin" : ".name");
  const std::string whole = read_file(path);
  for (size_t at = 0; at < whole.size(); ++at) {
    std::string flipped = whole;
    flipped[at] ^= 0x10;
    for (const std::string& damaged : {flipped, whole.substr(0, at)}) {
      CAPTURE(at, damaged.size());
      write_file(path, damaged);
      Store store(published.state.path());
      CHECK_THAT(is_pin ? store.pins().at(0).problem : store.inspect(key).problem(),
                 Catch::Contains(cat("snapshot ", key, " is damaged: ", path)));
      CHECK_NOTHROW(store.verify(published.id));
    }
  }
}

TEST_CASE("a child outlives damage to its root's manifest or index") {
  const Published published;
  const Seeds changes = run_of(1, 1, 5);
  {
    Store store(published.state.path());
    store.tag(make_child(store, {store.resolve("base")}, changes).snapshot, "child");
    store.remove("base");
  }
  const std::string path =
      data_path(published.state, published.id + GENERATE(as<std::string>(), ".manifest", ".memory-index"));
  if (GENERATE(false, true)) {
    std::filesystem::remove(path);
  } else {
    flip_byte(path, 30);
  }
  Store store(published.state.path());
  const auto child = store.resolve("child");
  CHECK(child->root() == nullptr);
  CHECK_NOTHROW(store.tag(child, "second"));
  CHECK(holds(make_child(store, {child, published.memory + changes, published.disk}, run_of(2, 1, 7))));
}

TEST_CASE("what a crash left is removed, and a write in progress is not") {
  const Published published;
  const std::string draft = published.state / "snapshots/refs/base:latest.name.new";
  replace_file(draft, "half a name");
  replace_file(data_path(published.state, "0123456789abcdef.manifest"), "half a manifest");
  Store store(published.state.path());
  CHECK(data_files(store, published.state).size() == 5);
  CHECK_FALSE(std::filesystem::exists(draft));
  {
    SnapshotWriter abandoned(store, nullptr);
    abandoned.add_memory(0, pages_of(published.memory, 0, 20));
    replace_file(data_path(published.state, "0123456789abcdef.disk-layer"), "12345");
    const Store::Collected collected = store.collect_garbage();
    CHECK(collected.files == 1);
    CHECK(collected.bytes == 5);
    CHECK(data_files(store, published.state).size() == 6);
  }
  CHECK(data_files(store, published.state).size() == 5);
}

TEST_CASE("a write that fails at any file leaves the earlier state whole") {
  const Published published;
  {
    Store store(published.state.path());
    const SnapshotPtr base = store.resolve("base");
    // Each file is larger than those written before it, so a rising limit stops at each in turn.
    proto::SnapshotDescription description = describe(32);
    description.set_source(std::string(4000, 'x'));

    std::set<std::string> failed_files;
    for (uint64_t bytes = 0; bytes < description.source().size(); bytes += 50) {
      CAPTURE(bytes);
      const auto error = error_of([&] {
        const FileSizeLimit limit(bytes);
        SnapshotWriter writer(store, base);
        for (uint32_t page = 0; page < 32; page += 2) writer.add_memory(page, Bytes(page_bytes, std::byte{1}));
        for (uint32_t block = 0; block < small_pages; block += 2) {
          writer.add_disk(block, Bytes(page_bytes, static_cast<std::byte>(block | 1)));
        }
        writer.finish(description);
      });
      const std::string text = error ? error->what() : "no error";
      REQUIRE_THAT(text, Catch::StartsWith("cannot write " + data_path(published.state, "")));
      const size_t dot = text.rfind('.');
      failed_files.insert(text.substr(dot, text.find(':', dot) - dot));
      CHECK(data_files(store, published.state).size() == 5);
    }
    CHECK(failed_files ==
          std::set<std::string>{".memory-layer", ".memory-index", ".disk-layer", ".disk-index", ".manifest"});

    const SnapshotPtr child = make_child(store, {base}, run_of(0, 1, 2)).snapshot;
    const auto refused_when_full = [](const std::function<void()>& change) {
      const FileSizeLimit limit(10);
      return error_of(change).has_value();
    };
    CHECK(refused_when_full([&] { store.tag(child, "base"); }));
    CHECK(refused_when_full([&] { store.tag(child, "other"); }));
    CHECK(refused_when_full([&] { store.pin("paused", child, "record"); }));
    CHECK(store.resolve("base") == base);
    CHECK(store.list().size() == 1);
    CHECK(store.pins().empty());
    CHECK(files_in(published.state / "snapshots/refs").size() == 1);
  }
  Store store(published.state.path());
  CHECK(holds(*store.resolve("base"), published.memory, published.disk));
  CHECK(data_files(store, published.state).size() == 5);
}

TEST_CASE("a kill after any system call of writing and publishing leaves each name and pin on a whole snapshot") {
  const Published published;
  const Seeds changes = run_of(0, 1, 5);
  // What the name points at in turn. The last shares no file with the others, which therefore go.
  const std::vector<Made> stages{{nullptr, published.memory, published.disk},
                                 {nullptr, published.memory + changes, published.disk + changes},
                                 {nullptr, changes, changes}};
  size_t stage = 0;
  std::set<size_t> stages_seen;
  bool pin_seen = false;
  bool killed = true;
  for (int calls = 0; killed; ++calls) {
    CAPTURE(calls);
    const TempDir state;
    std::filesystem::copy(published.state.path(), state.path(), std::filesystem::copy_options::recursive);
    killed = kill_after_calls(calls, [&] {
      Store store(state.path(), 0);
      SnapshotPtr child = make_child(store, {store.resolve("base")}, changes, changes).snapshot;
      store.pin("paused", child, "record");
      store.tag(std::exchange(child, nullptr), "base");
      store.unpin("paused");
      store.tag(make_root(store, changes, changes, 32).snapshot, "base");
    });

    Store store(state.path());
    CHECK_NOTHROW(store.verify("base"));
    // A later kill never finds an earlier stage.
    while (stage < stages.size() && !holds(*store.resolve("base"), stages[stage].memory, stages[stage].disk)) ++stage;
    REQUIRE(stage < stages.size());
    stages_seen.insert(stage);
    for (const Store::Pin& pin : store.pins()) {
      CHECK(pin.record == "record");
      CHECK(holds(*store.resolve(pin.snapshot_id), stages[1].memory, stages[1].disk));
      pin_seen = true;
    }
    store.unpin("paused");
    store.remove("base");
    CHECK(data_files(store, state).empty());
    CHECK(files_in(state / "snapshots/refs").empty());
  }
  CHECK(stages_seen.size() == stages.size());
  CHECK(pin_seen);
}

}  // namespace forkd::test
