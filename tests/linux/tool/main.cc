// The Linux tests' program inside the guest, where it is called `tool`. It starts far sooner than Python does on the
// emulated host.
//
//   tool emit MIB SEED         writes a pattern to standard output
//   tool expect MIB SEED       fails unless standard input is that pattern
//   tool hold NAME MIB SEED    starts the resident NAME, which holds a pattern in memory
//   tool start NAME            starts one of the residents named below
//   tool ask NAME              prints a resident's answer

#include <unistd.h>

#include <cstdio>
#include <map>
#include <vector>

#include "base/error.h"
#include "base/fd.h"
#include "base/units.h"
#include "tests/linux/tool/pattern.h"
#include "tests/linux/tool/workloads.h"

namespace forkd::test {
namespace {

constexpr size_t piece_words = 64 * kib / sizeof(uint64_t);

void emit(uint64_t bytes, uint64_t seed) {
  std::vector<uint64_t> piece(piece_words);
  for (uint64_t index = 0; index < bytes / sizeof(uint64_t); index += piece_words) {
    fill_pattern(piece, seed, index);
    write_all(STDOUT_FILENO, std::as_bytes(std::span(piece)), "standard output");
  }
}

void expect(uint64_t bytes, uint64_t seed) {
  std::vector<uint64_t> piece(piece_words);
  const auto buffer = std::as_writable_bytes(std::span(piece));
  for (uint64_t index = 0; index < bytes / sizeof(uint64_t); index += piece_words) {
    if (read_fully(STDIN_FILENO, buffer, "standard input") != buffer.size() || !holds_pattern(piece, seed, index)) {
      fail(ErrorCode::damaged, "the input is short or wrong after byte ", index * sizeof(uint64_t));
    }
  }
  if (read_fully(STDIN_FILENO, buffer, "standard input") != 0) fail(ErrorCode::damaged, "the input is too long");
}

std::string run_tool(const std::vector<std::string>& words) {
  const std::map<std::string, Answer (*)()> residents{{"witness", witness_renewal},
                                                      {"sleepers", sleep_on_each_cpu},
                                                      {"vectors", hold_vector_registers},
                                                      {"flood", flood_console},
                                                      {"writers", write_and_verify}};
  const auto number = [&](size_t index) { return std::stoull(words.at(index)); };
  const std::string& verb = words.at(0);
  if (verb == "ask") return ask_resident(words.at(1));
  if (verb == "start") return start_resident(words.at(1), residents.at(words.at(1)));
  if (verb == "hold") return start_resident(words.at(1), [&] { return hold_memory(number(2) * mib, number(3)); });
  if (verb != "emit" && verb != "expect") fail(ErrorCode::invalid_argument, "there is no command ", verb);
  (verb == "emit" ? emit : expect)(number(1) * mib, number(2));
  return "";
}

}  // namespace
}  // namespace forkd::test

int main(int argc, char** argv) {
  try {
    std::fputs(forkd::test::run_tool({argv + 1, argv + argc}).c_str(), stdout);
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "tool: %s\n", error.what());
    return 1;
  }
}
