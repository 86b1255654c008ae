#include "pool/secret_scan.h"

#include <algorithm>
#include <catch2/catch.hpp>
#include <random>

#include "base/error.h"

namespace forkd::pool {
namespace {

TEST_CASE("a scan finds a secret exactly when a plain search does, wherever the pieces end") {
  // Few letters, so that secrets overlap and hold each other.
  std::minstd_rand random(GENERATE(1, 2));
  const auto text_of_length = [&](size_t length) {
    std::string text(length, '\0');
    for (char& letter : text) letter = std::string_view("a\0\xff", 3)[random() % 3];
    return text;
  };
  for (int round = 0; round < 2000; ++round) {
    std::vector<std::string> secrets(random() % 6);
    for (std::string& secret : secrets) secret = text_of_length(2 + (random() % 6));
    const std::string disk = text_of_length(random() % 40);
    const size_t piece_bytes = 1 + (random() % 8);
    SecretScan scan(secrets);
    bool found = false;
    try {
      for (size_t start = 0; start < disk.size(); start += piece_bytes) scan.add(disk.substr(start, piece_bytes));
    } catch (const Error&) {
      found = true;
    }
    REQUIRE(found == std::ranges::any_of(secrets, [&](const auto& each) { return disk.find(each) != disk.npos; }));
  }
}

}  // namespace
}  // namespace forkd::pool
