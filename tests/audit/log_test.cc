#include "forkd/audit/log.h"

#include <sys/resource.h>

#include <catch2/catch.hpp>
#include <csignal>
#include <filesystem>
#include <fstream>

#include "base/file.h"
#include "forkd/audit/budget.h"
#include "forkd/audit/reader.h"
#include "forkd/audit/record.h"
#include "proto/errors.h"
#include "tests/audit/records.h"
#include "tests/support/temp_dir.h"

// clang-format off
#include <boost/asio/io_context.hpp>
// clang-format on

namespace forkd::test {
namespace {

using namespace std::chrono_literals;
using audit::make_record;

AuditRecords read_log(const TempDir& folder, const std::string& tenant = "") {
  proto::AuditRequest request;
  request.set_tenant(tenant);
  audit::Reader reader(folder.path(), request);
  AuditRecords records;
  for (bool more = true; more;) {
    proto::AuditRecords part;
    more = reader.read_some(part);
    for (const std::string& line : part.lines()) records.emplace_back(line);
  }
  return records;
}

bool are_numbered_in_turn(const AuditRecords& records) {
  const auto skips = [](const auto& one, const auto& next) { return next.number("seq") != one.number("seq") + 1; };
  return std::ranges::adjacent_find(records, skips) == records.end();
}

// A log with an event loop. Going out of scope is as a crash to it.
struct OpenLog {
  explicit OpenLog(const TempDir& folder, const audit::Log::Limits& limits = {.keep_bytes = gib})
      : log(loop.get_executor(), folder.path(), limits) {}

  void add(const std::string& tenant, size_t count = 1, size_t padding = 0) {
    for (size_t index = 0; index < count; ++index) {
      log.append(tenant, make_record(tenant, "call", {{"padding", std::string(padding, 'x')}}));
    }
  }
  void run(Task<> task) {
    std::optional<std::exception_ptr> outcome;
    const auto note_outcome = [](Task<> inner, std::optional<std::exception_ptr>* to) -> Task<> {
      try {
        co_await std::move(inner);
        to->emplace();
      } catch (...) {
        to->emplace(std::current_exception());
      }
    };
    spawn(loop.get_executor(), note_outcome(std::move(task), &outcome));
    while (!outcome) loop.run_one();
    if (*outcome) std::rethrow_exception(*outcome);
  }

  asio::io_context loop;
  audit::Log log;
};

// Writes beyond this size of a file fail half way, as they do on a full disk.
class FileSizeLimit {
 public:
  explicit FileSizeLimit(rlim_t bytes) {
    std::signal(SIGXFSZ, SIG_IGN);
    check(::getrlimit(RLIMIT_FSIZE, &before_), "read a limit");
    const rlimit lower{bytes, before_.rlim_max};
    check(::setrlimit(RLIMIT_FSIZE, &lower), "lower a limit");
  }
  FileSizeLimit(const FileSizeLimit&) = delete;
  FileSizeLimit& operator=(const FileSizeLimit&) = delete;
  ~FileSizeLimit() { ::setrlimit(RLIMIT_FSIZE, &before_); }

 private:
  rlimit before_{};
};

TEST_CASE("A record is one line of printable ASCII, whatever bytes it holds") {
  std::string every_byte;
  for (int byte = 0; byte < 256; ++byte) every_byte += static_cast<char>(byte);
  const std::string valid = "\"}\n{\x1b[2J\xc2\x9b\xe2\x80\xae caf\xc3\xa9 \xf0\x9f\x90\x99";
  const std::string line = make_record(
      "acme", "file", {{"all", every_byte}, {"valid", valid}, {"broken", "\xff\xed\xa0\x80 \xc0\x80 \xe2\x82"}});
  CHECK(std::ranges::all_of(line, [](char c) { return c >= ' ' && c <= '~'; }));
  const AuditRecord record(line);
  CHECK(record["valid"] == valid);
  CHECK(record["broken"] == R"(\xff\xed\xa0\x80 \xc0\x80 \xe2\x82)");
  CHECK(AuditRecord(make_record("acme", "resumed", {}))["kind"] == "resumed");
  CHECK(audit::time_text(1'900'000'000'000'012'999) == "2030-03-17T17:46:40.000012Z");
}

TEST_CASE("Records are numbered across restarts, and a crash is noted and leaves no half line") {
  const TempDir folder;
  {
    OpenLog first(folder);
    first.add("acme", 2);
    first.run(first.log.close());
  }
  {
    OpenLog second(folder);
    second.add("acme");
    second.run(second.log.flush());
  }
  std::ofstream(audit::list_segments(folder / "acme").at(0), std::ios::app) << R"({"v":1,"seq":4,"ti)";
  CHECK(read_log(folder).size() == 3);
  OpenLog third(folder);
  third.add("acme");
  third.run(third.log.flush());
  const AuditRecords records = read_log(folder);
  CHECK(column(records, "kind") == "call call call lost call");
  CHECK(column(records, "seq") == "1 2 3 4 5");
  CHECK(column(records, "v") == "1 1 1 1 1");
}

TEST_CASE("A log whose last records could not be written at its close says so when it is next opened") {
  const TempDir folder;
  {
    OpenLog first(folder);
    first.add("acme");
    first.run(first.log.flush());
    first.add("acme", 1, 2 * kib);
    const FileSizeLimit full(kib);
    first.run(first.log.close());
  }
  OpenLog second(folder);
  second.run(second.log.close());
  CHECK(column(read_log(folder), "kind") == "call lost");
}

TEST_CASE("Rotation bounds a tenant's files, says what it removed, and spares other tenants") {
  const TempDir folder;
  OpenLog open(folder, {.keep_bytes = mib});
  open.add("quiet");
  open.add("loud", 3000, kib);
  open.run(open.log.flush());

  uint64_t bytes = 0;
  for (const std::string& path : audit::list_segments(folder / "loud")) bytes += std::filesystem::file_size(path);
  CHECK(bytes > mib / 2);
  CHECK(bytes < mib + 128 * kib);
  CHECK(read_log(folder, "quiet").size() == 1);
  AuditRecords records = read_log(folder, "loud");
  CHECK(are_numbered_in_turn(records));
  const uint64_t first_kept = records.front().number("seq");
  std::erase_if(records, [](const AuditRecord& record) { return record["kind"] != "rotated"; });
  REQUIRE_FALSE(records.empty());
  CHECK(records.back().number("to_seq") == first_kept - 1);
}

TEST_CASE("Records go to a new file when an operator has moved the files away") {
  const TempDir folder;
  OpenLog open(folder);
  open.add("acme", 2);
  open.run(open.log.flush());
  std::filesystem::remove_all(folder / "acme");
  open.add("acme");
  open.run(open.log.flush());
  CHECK(column(read_log(folder), "seq") == "3");
}

TEST_CASE("On a full disk records wait, then work is refused, and what does not fit in memory is counted") {
  const TempDir folder;
  OpenLog open(folder, {.keep_bytes = gib, .behind_bytes = 64 * kib, .backlog_bytes = 128 * kib});
  constexpr size_t total = 200;
  bool refused = false;
  std::string problem;
  {
    const FileSizeLimit full(kib + kib / 2);
    open.add("acme", 2, kib);
    open.run(open.log.flush());
    open.run(open.log.keep_up("acme"));
    problem = open.log.problem("acme");
    open.add("acme", total - 2, kib);
    open.add("other");
    try {
      open.run(open.log.keep_up("acme"));
    } catch (const Refusal& refusal) {
      refused = refusal.resource() == "audit";
    }
    open.run(open.log.keep_up("other"));
  }
  CHECK(refused);
  CHECK_THAT(problem, Catch::Contains("wait in memory"));
  CHECK(read_log(folder, "other").size() == 1);

  open.run(open.log.keep_up("acme"));
  CHECK(open.log.problem("").empty());
  const AuditRecords records = read_log(folder, "acme");
  CHECK(are_numbered_in_turn(records));
  REQUIRE(records.back()["kind"] == "lost");
  CHECK(records.back().number("records") > 0);
  CHECK(records.size() - 1 + records.back().number("records") == total);
}

TEST_CASE("Tenants' records are read in the order of their times, and a damaged line is reported") {
  const TempDir folder;
  for (const char* tenant : {"a", "b"}) std::filesystem::create_directory(folder / tenant);
  const auto line = [](int second) {
    return cat(R"({"time":"2030-01-01T00:00:0)", second, R"(.000000Z","kind":"k)", second, "\"}\n");
  };
  replace_file(folder / "a/0000000000000001.jsonl", line(1) + line(4));
  replace_file(folder / "b/0000000000000001.jsonl", line(2));
  replace_file(folder / "b/0000000000000002.jsonl", line(3) + "\x1b[2J\n" + line(5));
  CHECK(column(read_log(folder), "kind") == "k1 k2 k3 lost k4 k5");
}

TEST_CASE("A budget gives a minute's worth at once, and then its rate") {
  audit::Budget budget(60 * kib);
  const auto start = audit::Budget::Time() + 1h;
  budget.spend(start, 59 * kib);
  CHECK(budget.wait(start) == 0s);
  budget.spend(start, 3 * kib);
  CHECK(std::chrono::round<std::chrono::milliseconds>(budget.wait(start)) == 2s);
  CHECK(budget.wait(start + 3s) == 0s);
  budget.spend(start + 1h, 61 * kib);
  CHECK(budget.wait(start + 1h) > 0s);
}

}  // namespace
}  // namespace forkd::test
