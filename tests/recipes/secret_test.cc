#include <catch2/catch.hpp>

#include "base/file.h"
#include "tests/support/temp_dir.h"
#include "tools/builder/secrets.h"

namespace forkd::test {
namespace {

using builder::parse_secrets;

TEST_CASE("a secret is hidden wherever the output is cut") {
  const builder::Secrets secrets{{"A", "aab\n"}, {"B", "aabcd"}, {"KEY", "first line\nsecond line\n"}};
  const std::string_view output = "aaab aabcd aabc <second line> first line\nsecond line aa";
  for (size_t size = 1; size <= output.size(); ++size) {
    builder::Redactor redactor(secrets);
    std::string shown;
    for (size_t start = 0; start < output.size(); start += size) shown += redactor.add(output.substr(start, size));
    CHECK(shown + redactor.finish() == "a[secret] [secret] [secret]c <[secret]> [secret] aa");
  }
  CHECK(builder::Redactor(secrets).add("no delay") == "no delay");
}

TEST_CASE("each long line of a secret is searched for, unless it only frames the others") {
  const std::string key = "-----BEGIN PRIVATE KEY-----\r\nQUJDREVGR0g=\r\nshort\r\n-----END PRIVATE KEY-----";
  const std::string settings = "[default]\n  token = hunter2";
  CHECK_THAT(builder::searchable_parts({{"A", key + "\r\n"}, {"B", settings}, {"C", "tiny"}, {"D", "[one line]"}}),
             Catch::UnorderedEquals<std::string>({key, "QUJDREVGR0g=", settings, "token = hunter2", "[one line]"}));
}

TEST_CASE("a secret comes from a variable, a file or the argument, and no error quotes it") {
  const TempDir folder;
  replace_file(folder / "key", "from a file\n");
  const builder::Secrets expected{{"PATH", std::getenv("PATH")}, {"B", "from a file\n"}, {"C", "x=y"}};
  CHECK(parse_secrets({"PATH", "B=@" + folder / "key", "C=x=y"}) == expected);
  CHECK_THROWS_WITH(parse_secrets({"FORKD_NO_SUCH_VARIABLE"}), Catch::Contains("exported"));
  CHECK_THROWS_WITH(parse_secrets({"A=\n"}), Catch::Contains("empty"));
  CHECK_THROWS_WITH(parse_secrets({"A=hunter2", "A=hunter2"}), Catch::Contains("twice") && !Catch::Contains("hunter2"));
  CHECK_THROWS_WITH(parse_secrets({"hunter-2"}), Catch::Contains("NAME=@FILE") && !Catch::Contains("hunter"));
}

}  // namespace
}  // namespace forkd::test
