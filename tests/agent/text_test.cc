#include <catch2/catch.hpp>

#include "base/error.h"
#include "guest-init/agent/hosts_file.h"
#include "guest-init/exec/account.h"
#include "guest-init/exec/output_tail.h"

namespace forkd::guest {
namespace {

constexpr std::string_view passwd_text =
    "root:x:0:0:root:/root:/bin/sh\n"
    "#old:x:1000:1::/old:\n"
    "\n"
    "broken\n"
    "nogid:x:7::::\n"
    "ann:x:1000:100:Ann:/home/ann:/bin/sh";
constexpr std::string_view group_text = "users:x:100:ann\nsudo:x:27:bob,ann\nother:x:28:anna,an\n";

std::string describe(const Account& account) {
  std::string text = cat(account.uid, ":", account.gid, " ", account.home);
  for (const gid_t group : account.groups) text += cat(" ", group);
  return text;
}

}  // namespace

TEST_CASE("A user resolves to IDs, a home and groups") {
  const auto [user, expected] = GENERATE(table<std::string, std::string>({
      {"", "0:0 /root 0"},
      {"ann", "1000:100 /home/ann 100 27"},
      {"1000", "1000:100 /home/ann 100 27"},
      {"ann:other", "1000:28 /home/ann 28"},
      {"ann:5", "1000:5 /home/ann 5"},
      {":sudo", "0:27 /root 27"},
      {"4242", "4242:0 / 0"},
  }));
  CHECK(describe(resolve_account(user, passwd_text, group_text)) == expected);
}

TEST_CASE("Root and numbers need no account files") {
  CHECK(describe(resolve_account("", "", "")) == "0:0 / 0");
  CHECK(describe(resolve_account("root:root", "", "")) == "0:0 / 0");
  CHECK(describe(resolve_account("5:6", "", "")) == "5:6 / 6");
}

TEST_CASE("An ID has the name of its entry, not of a comment, or else its number") {
  CHECK(name_for(1000, passwd_text) == "ann");
  CHECK(name_for(27, group_text) == "sudo");
  CHECK(name_for(4242, passwd_text) == "4242");
}

TEST_CASE("A user that cannot be resolved never falls back to root") {
  const std::string user = GENERATE("bob", "broken", "nogid", "-1", "4294967295", "4294967296", "1x", "ann:none");
  CHECK_THROWS_AS(resolve_account(user, passwd_text, group_text), Error);
}

TEST_CASE("A new host name replaces the agent's line in /etc/hosts, and no other") {
  const std::string first = with_hostname("127.0.1.1 mine", "first");
  CHECK_THAT(first, Catch::StartsWith("127.0.1.1 mine\n127.0.1.1\tfirst\t#"));
  const std::string second = with_hostname(first + "10.0.0.1 first", "second");
  CHECK(second == with_hostname("127.0.1.1 mine\n", "second") + "10.0.0.1 first\n");
  CHECK(with_hostname(second, "second") == second);
}

TEST_CASE("/etc/hosts gains localhost only if it lacks it") {
  CHECK(with_localhost("127.0.0.1\tlocalhost") == "127.0.0.1\tlocalhost");
  const std::string lacking = GENERATE("", "# 127.0.0.1 localhost\n", "::1 ip6-localhost\n");
  CHECK_THAT(with_localhost(lacking), Catch::StartsWith("127.0.0.1\tlocalhost\n") && Catch::EndsWith(lacking));
}

TEST_CASE("A host name must fit the kernel and one word of /etc/hosts") {
  CHECK_NOTHROW(validate_hostname(std::string(64, 'a')));
  CHECK_THROWS_AS(validate_hostname(std::string(65, 'a')), Error);
  CHECK_THROWS_AS(validate_hostname(""), Error);
  CHECK_THROWS_AS(validate_hostname("a b"), Error);
}

TEST_CASE("The tail holds exactly the latest output") {
  OutputTail tail;
  std::string all;
  for (int line = 0; line < 50'000; ++line) {
    const std::string bytes = line == 45'000 ? std::string(20'000, 'x') : cat(line, "\n");
    tail.append(proto::Data::STDOUT, bytes);
    all += bytes;
  }
  std::string kept;
  for (const auto& piece : tail.pieces()) kept += piece.bytes;
  CHECK((kept == all.substr(all.size() - OutputTail::max_bytes)));
}

TEST_CASE("The tail keeps channels apart, in a bounded number of pieces") {
  OutputTail tail;
  for (int count = 0; count < 10'000; ++count) {
    tail.append(proto::Data::STDOUT, "o");
    tail.append(proto::Data::STDERR, "e");
  }
  CHECK(tail.pieces().size() == OutputTail::max_pieces);
  CHECK(tail.pieces().back().channel == proto::Data::STDERR);
  CHECK(tail.pieces().back().bytes == "e");
}

}  // namespace forkd::guest
