#include "guest-init/net/stub_resolver.h"

#include <catch2/catch.hpp>

#include "base/fields.h"
#include "base/text.h"

namespace forkd::guest {
namespace {

using namespace std::string_literals;

constexpr char type_a = 1, type_aaaa = 28;

std::string query(std::string_view name, char type = type_a) {
  std::string bytes = "\x12\x34\1\0\0\1\0\0\0\0\0\0"s;
  while (!name.empty()) {
    const std::string_view label = take_field(name, '.');
    bytes += static_cast<char>(label.size());
    bytes += label;
  }
  return bytes + "\0\0"s + type + "\0\1"s;
}

int code_of(const std::string& answer) {
  return answer.at(3) & 0xf;
}

uint32_t resolve(StubResolver& resolver, std::string_view name) {
  const std::string answer = resolver.answer(query(name));
  return std::stoul(to_hex(answer.substr(answer.size() - 4)), nullptr, 16);
}

TEST_CASE("an answer repeats the question and gives a stand-in") {
  CHECK(to_hex(StubResolver().answer(query("A.b"))) ==
        "123481800001000100000000"
        "014101620000010001"
        "c00c000100010000003c0004c6120002");
}

TEST_CASE("a stand-in leads back to its name, and any other address to itself") {
  StubResolver resolver;
  const uint32_t first = resolve(resolver, "a.test");
  CHECK(resolve(resolver, "b.test") != first);
  CHECK(resolve(resolver, "A.TEST") == first);
  CHECK(resolver.host_at(first) == "a.test");
  CHECK(resolver.host_at(0xc0000201) == "192.0.2.1");
  CHECK_FALSE(resolver.host_at(first + 100));
  CHECK_FALSE(resolver.host_at(own_address));
}

TEST_CASE("other kinds of record are absent, and names that no host has do not exist") {
  StubResolver resolver;
  const std::string answer = resolver.answer(query("a.test", type_aaaa));
  CHECK(code_of(answer) == 0);
  CHECK(answer.size() == query("a.test").size());
  CHECK(code_of(resolver.answer(query("a\0b.test"s))) == 3);
}

TEST_CASE("a cut or looping query gets an error, and an answer gets nothing") {
  StubResolver resolver;
  const std::string whole = query("a.test");
  for (size_t size = 0; size < whole.size(); ++size) {
    const std::string answer = resolver.answer(whole.substr(0, size));
    CHECK((size < 12 ? answer.empty() : code_of(answer) == 1));
  }
  CHECK(code_of(resolver.answer(whole.substr(0, 12) + "\xc0\x0c\0\1\0\1"s)) == 1);
  CHECK(resolver.answer(resolver.answer(whole)).empty());
}

TEST_CASE("a full table forgets the name that was asked for longest ago") {
  StubResolver resolver;
  const uint32_t kept = resolve(resolver, "kept.test"), forgotten = resolve(resolver, "forgotten.test");
  resolve(resolver, "kept.test");
  for (size_t count = 1; count < StubResolver::max_names; ++count) resolve(resolver, cat("n", count, ".test"));
  CHECK(resolver.host_at(kept) == "kept.test");
  CHECK_FALSE(resolver.host_at(forgotten));
}

}  // namespace
}  // namespace forkd::guest
