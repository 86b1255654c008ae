// Rules as a tenant writes them, and hosts as a guest spells them. Nothing is looked up or dialled.
#include <arpa/inet.h>

#include "forkd/allowlist/policy.h"
#include "tests/fuzz/script.h"
#include "tests/fuzz/target.h"

namespace forkd::fuzz {
namespace allowlist {
namespace {

using namespace network;

enum Kind : uint8_t { allowed = 1, limit, host, port, resolved };

Rules rules_of(const std::vector<std::string_view>& texts) {
  Rules rules;
  for (const std::string_view text : texts) {
    if (!succeeds({ErrorCode::invalid_argument}, [&] { rules.push_back(Rule::parse(text)); })) continue;
    const Rule& rule = rules.back();
    require(rule.first_port >= 1 && rule.first_port <= rule.last_port, "a rule has ports");
    require(covers({rule}, rule), "a rule covers itself");
  }
  return rules;
}

bool allows(const Rule& rule, const Destination& destination, const Address& address) {
  return judge({.allowed = {rule}}, destination, address) == Verdict::allowed;
}

void check_spelling(const Destination& destination) {
  const auto again = Destination::parse(destination.host, destination.port);
  require(again && again->host == destination.host && again->address == destination.address, "a spelling is final");
  in_addr numeric{};
  require(destination.address || ::inet_aton(destination.host.c_str(), &numeric) == 0, "no name reads as an address");
  const Rule own = Rule::parse(endpoint_text(destination.host, destination.port));
  require(judge({.allowed = {own}}, destination) == Verdict::allowed, "a destination's own text allows it");
}

void check_verdict(const Policy& policy, const Destination& destination, const Address& address) {
  if (judge(policy, destination, address) != Verdict::allowed) return;
  require(judge(policy, destination) == Verdict::allowed, "a resolver's answer allows nothing by itself");
  const auto names_it = [&](const Rule& rule) {
    return rule.kind == Rule::Kind::addresses && is_private(rule.range) && rule.range.contains(address) &&
           rule.first_port <= destination.port && destination.port <= rule.last_port;
  };
  for (const Rules& rules : {policy.allowed, policy.limit.value_or(policy.allowed)}) {
    require(judge({.allowed = rules}, destination, address) == Verdict::allowed, "both lists agree");
    require(!is_private(address) || std::ranges::any_of(rules, names_it), "a private address needs a private rule");
  }
}

void run(std::string_view input) {
  constexpr size_t most_steps = 24;
  const Script script(input);
  if (script.steps().size() > most_steps) return;
  Policy policy{.allowed = rules_of(script.all(allowed))};
  if (script.number(limit)) policy.limit = rules_of(script.all(limit));

  for (const std::string_view text : script.all(host)) {
    const auto destination = Destination::parse(text, script.number(port).value_or(443));
    if (!destination) continue;
    check_spelling(*destination);
    const auto address = destination->address ? destination->address : Address::parse(script.bytes(resolved));
    if (!address) continue;
    check_verdict(policy, *destination, *address);
    for (const Rule& outer : policy.limit.value_or(Rules())) {
      for (const Rule& inner : policy.allowed) {
        require(
            !covers({outer}, inner) || !allows(inner, *destination, *address) || allows(outer, *destination, *address),
            "a rule allows all that a rule which it covers does");
      }
    }
  }
}

std::vector<std::string> seeds() {
  return {step(allowed, "*.example.test:443") + step(allowed, "10.1.0.0/16:400-8999") + step(limit, "*") +
              step(limit, "10.0.0.0/8") + step(host, "A.Example.Test.") + step(resolved, "10.1.2.3"),
          step(allowed, "[fd00::1]:80") + step(allowed, "::/0") + step(limit, "[fd00::/8]") + step(host, "fd00::1") +
              step(host, "2001:db8::1") + step(port, 80),
          step(allowed, "0.0.0.0/0") + step(allowed, "a.test") + step(host, "::ffff:127.0.0.1") + step(host, "0x7f.1") +
              step(host, "192.0.2.1") + step(host, "a.test") + step(resolved, "192.0.2.1")};
}

}  // namespace
}  // namespace allowlist

const Target allowlist_target{"allowlist", allowlist::run, allowlist::seeds};

}  // namespace forkd::fuzz
