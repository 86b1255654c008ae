#include <catch2/catch.hpp>

#include "base/toml_text.h"

namespace forkd {
namespace {

TEST_CASE("TOML from Windows, with a byte order mark and CR LF, gives scripts with plain line ends") {
  const toml::table table = parse_toml("\xef\xbb\xbfone = '''\r\na\r\nb'''\r\ntwo = \"\"\"a\r\nb\"\"\"\r\n", "a.toml");
  CHECK(scalar_text(table.at("one")) == "a\nb");
  CHECK(scalar_text(table.at("two")) == "a\nb");
}

TEST_CASE("TOML in another encoding, or with CR alone at its line ends, is an error that names the file") {
  using namespace std::string_literals;
  CHECK_THROWS_WITH(parse_toml("\xff\xfex\0=\0001\0"s, "a.toml"),
                    Catch::StartsWith("a.toml, line 1") && Catch::EndsWith("save the file as UTF-8"));
  for (const std::string& text : {"x\0=\0001\0"s, "\0x\0=\0001"s, "x = 'caf\xe9'"s, "# note\rx = 1\r"s}) {
    CHECK_THROWS_WITH(parse_toml(text, "a.toml"), Catch::StartsWith("a.toml, line 1"));
  }
}

}  // namespace
}  // namespace forkd
