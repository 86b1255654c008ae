#include "base/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <catch2/catch.hpp>
#include <filesystem>
#include <set>

#include "base/random.h"
#include "files/tree_writer.h"
#include "tests/agent/agent_process.h"
#include "tests/support/sanitizers.h"

namespace forkd::test {
namespace {

namespace fs = std::filesystem;
using Change = proto::FileChange;
using Info = proto::FileInfo;
using Paths = std::set<std::string>;
using proto::FileRequest;

struct Files : AgentProcess {
  template <typename Choose>
  Call& open(const std::string& name, Choose choose) {
    proto::HostMessage message;
    message.mutable_files()->set_user(script("").user());
    message.mutable_files()->set_path(folder / name);
    std::invoke(choose, *message.mutable_files());
    return host.open(message);
  }
  template <typename Choose>
  Call& ask(const std::string& name, Choose choose) {
    return host.finish(open(name, choose));
  }

  files::ItemSender sender_for(Call& call) {
    return {max_data_bytes, [this, &call](proto::FileItems items) {
              const size_t cost = files::window_cost(items);
              host.wait_until([&] { return call.ended || call.input_window >= cost; });
              call.input_window -= cost;
              proto::HostMessage message;
              *message.mutable_file_items() = std::move(items);
              host.send(call, message);
            }};
  }
  Call& upload(Call& call, std::string_view contents) {
    files::ItemSender sender = sender_for(call);
    sender.add_contents(contents);
    sender.end();
    return host.finish(call);
  }

  std::string sh(std::string_view text) {
    const Call& call = host.run(script(text));
    INFO(call.errors);
    REQUIRE(call.exit.value().status() == 0);
    return call.output;
  }
  void await_change(const Call& call, const std::string& path, Change::Kind kind) {
    host.wait_until([&] {
      return std::ranges::any_of(call.changes, [&](const Change& c) { return c.path() == path && c.kind() == kind; });
    });
  }
};

int code_of(const Call& call) {
  return call.error ? call.error->code() : -1;
}

Paths paths_in(const Call& call) {
  Paths paths;
  for (const Info& entry : call.entries) paths.insert(entry.path());
  return paths;
}

TEST_CASE_METHOD(Files, "A file is written and read back unchanged") {
  const std::string contents = random_bytes(GENERATE(0, 1, 3 * mib + 1));
  const Call& written = upload(open("a/b/file",
                                    [](FileRequest& request) {
                                      request.mutable_write()->set_make_parents(true);
                                      request.mutable_write()->set_mode(0666);
                                    }),
                               contents);
  REQUIRE(written.done);
  CHECK(written.entries.at(0).size_bytes() == contents.size());
  CHECK(written.entries.at(0).mode() == 0666);
  CHECK((ask("a/b/file", &FileRequest::mutable_read).output == contents));

  CHECK(upload(open("a/b/file", &FileRequest::mutable_write), "short").entries.at(0).mode() == 0666);
  CHECK(read_file(folder / "a/b/file") == "short");
}

TEST_CASE_METHOD(Files, "Stat and list describe files, folders and links") {
  const std::string user = sh("mkdir -p d/e/f; printf abc >d/x; chmod 640 d/x; touch -d @5 d/x; ln -s x d/l; id -un");
  const Info file = ask("d/x", &FileRequest::mutable_stat).entries.at(0);
  CHECK(file.path() == folder / "d/x");
  CHECK(file.size_bytes() == 3);
  CHECK(file.mode() == 0640);
  CHECK(file.modified_unix_ns() == 5'000'000'000);
  CHECK(file.owner() + "\n" == user);
  CHECK(ask("d/l", &FileRequest::mutable_stat).entries.at(0).link_target() == "x");
  CHECK(ask("d/l", [](FileRequest& r) { r.mutable_stat()->set_follow_link(true); }).entries.at(0).kind() == Info::FILE);
  CHECK(paths_in(ask("d", &FileRequest::mutable_list)) == Paths{"e", "l", "x"});
  CHECK(paths_in(ask("d", [](FileRequest& r) { r.mutable_list()->set_depth(2); })) == Paths{"e", "e/f", "l", "x"});

  sh("mkdir many; cd many; seq 4000 | xargs touch");
  CHECK(paths_in(ask("many", &FileRequest::mutable_list)).size() == 4000);
}

TEST_CASE_METHOD(Files, "Folders are made, moved and removed, and a removal follows no link") {
  CHECK(ask("d", &FileRequest::mutable_make_folder).entries.at(0).kind() == Info::FOLDER);
  CHECK(code_of(ask("d", &FileRequest::mutable_make_folder)) == proto::Error::CONFLICT);
  sh("mkdir -p kept d/e; touch kept/x d/e/y; ln -s ../kept d/l; ln -s kept link");
  CHECK(ask("d", [&](FileRequest& r) { r.mutable_move()->set_to(folder / "moved"); }).done);
  CHECK(code_of(ask("moved", &FileRequest::mutable_remove)) == proto::Error::CONFLICT);

  const auto remove_all = [](FileRequest& r) { r.mutable_remove()->set_recursive(true); };
  CHECK(code_of(ask("kept/.", remove_all)) == proto::Error::INVALID_ARGUMENT);
  CHECK(ask("moved", remove_all).done);
  CHECK(ask("link/", remove_all).done);
  CHECK(sh("ls . kept") == ".:\njournal\nkept\n\nkept:\nx\n");
}

TEST_CASE_METHOD(Files, "A file call that cannot be served says why, and a named pipe does not hang it") {
  sh("mkfifo pipe");
  CHECK(code_of(ask("absent", &FileRequest::mutable_read)) == proto::Error::NOT_FOUND);
  CHECK(code_of(ask("pipe", &FileRequest::mutable_read)) == proto::Error::INVALID_ARGUMENT);
  CHECK(code_of(ask("pipe", &FileRequest::mutable_write)) == proto::Error::INVALID_ARGUMENT);
  CHECK(code_of(ask("journal", &FileRequest::mutable_list)) == proto::Error::INVALID_ARGUMENT);
  CHECK(code_of(ask(std::string("journal\0x", 9), &FileRequest::mutable_stat)) == proto::Error::INVALID_ARGUMENT);
  CHECK(code_of(ask("journal", [](FileRequest&) {})) == proto::Error::UNSUPPORTED);
  CHECK(code_of(upload(open("absent/x", &FileRequest::mutable_write), std::string(mib, 'x'))) ==
        proto::Error::NOT_FOUND);
}

TEST_CASE_METHOD(Files, "A stalled file holds back nothing else, and memory stays flat") {
  sh("truncate -s 48M big");
  const uint64_t baseline = peak_memory_bytes();
  Call& call = open("big", &FileRequest::mutable_read);
  call.stalled = true;
  host.wait_until([&] { return call.unpaid_bytes > stream_window_bytes / 2; });
  CHECK(sh("echo alive") == "alive\n");
  host.resume(call);
  CHECK(host.finish(call).output.size() == 48 * mib);
  CHECK(upload(open("copy", &FileRequest::mutable_write), call.output).done);
  if (memory_can_be_judged()) CHECK(peak_memory_bytes() < baseline + 2 * mib);
}

TEST_CASE_METHOD(Files, "A watch reports changes, also in new folders, and ends with its folder") {
  sh("mkdir -p w/old");
  Call& deep = open("w", [](FileRequest& r) { r.mutable_watch()->set_recursive(true); });
  Call& flat = open("w", &FileRequest::mutable_watch);
  host.wait_until([&] { return !deep.entries.empty() && !flat.entries.empty(); });
  sh("cd w; echo >old/a; mkdir -p new/er; touch new/er/b");
  await_change(deep, "old/a", Change::WRITTEN);
  await_change(deep, "new/er/b", Change::CREATED);
  sh("cd w; mv new newer");
  await_change(deep, "new", Change::MOVED_AWAY);
  await_change(deep, "newer/er/b", Change::CREATED);
  sh("chmod 600 w/newer/er/b; rm -r w");
  await_change(deep, "newer/er/b", Change::ATTRIBUTES);
  await_change(deep, "old/a", Change::REMOVED);
  CHECK(host.finish(deep).done);
  CHECK(host.finish(flat).done);
  CHECK(std::ranges::none_of(flat.changes, [](const Change& c) { return c.path().find('/') != std::string::npos; }));
}

TEST_CASE_METHOD(Files, "A tree keeps its modes, times and links, in and out") {
  sh("mkdir -p t/locked t/empty; cd t; seq 99999 >locked/a; ln locked/a hard; ln -s /nowhere soft; touch \"$(printf "
     "'\\377 x')\"; chmod 751 hard; chmod 555 locked; touch -d @-1.5 empty");
  const auto listing = [&](std::string_view root) {
    return sh(cat("cd ", root, "; find . -printf '%p %y %m %n %T@ %l\\n' | LC_ALL=C sort; cksum hard"));
  };
  // The second round meets what the first has left.
  for (int round = 0; round < 2; ++round) {
    Call& in = open("", [](FileRequest& r) { r.mutable_write_tree()->set_name("in"); });
    files::ItemSender sender = sender_for(in);
    files::read_tree(folder / "t", files::Follow::no, sender);
    sender.end();
    REQUIRE(host.finish(in).done);
    CHECK(listing("in") == listing("t"));
  }
  const Call& out = ask("in", &FileRequest::mutable_read_tree);
  CHECK(paths_in(out) == Paths{"", "locked", "locked/a", "empty", "hard", "soft", "\377 x"});
  CHECK(out.output.size() == fs::file_size(folder / "t/hard"));
  sh("chmod -R u+w .");
}

TEST_CASE_METHOD(Files, "A cancelled call leaves no descriptor and no unfinished file") {
  sh("mkdir d");
  // Answered only once the command's descriptors are closed.
  ask("d", &FileRequest::mutable_stat);
  const size_t baseline = open_descriptors();
  const Call& watch = open("", &FileRequest::mutable_watch);
  Call& tree = open("d/file", &FileRequest::mutable_write_tree);
  files::ItemSender sender = sender_for(tree);
  sender.add(Info());
  sender.add_contents("half");
  sender.flush();
  REQUIRE(eventually([&] { return !fs::is_empty(folder / "d"); }));
  host.cancel(tree);
  host.cancel(watch);
  CHECK(eventually([&] { return fs::is_empty(folder / "d") && open_descriptors() <= baseline; }));
}

}  // namespace
}  // namespace forkd::test
