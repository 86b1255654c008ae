#include "forkd/allowlist/policy.h"

#include <algorithm>

#include "base/error.h"
#include "base/number.h"

namespace forkd::network {
namespace {

using Kind = Rule::Kind;

bool parse_ports(std::string_view text, Rule& rule) {
  const size_t dash = text.find('-');
  const auto first = parse_number<uint16_t>(text.substr(0, dash));
  const auto last = dash == std::string_view::npos ? first : parse_number<uint16_t>(text.substr(dash + 1));
  if (!first || !last || *first == 0 || *first > *last) return false;
  rule.first_port = *first;
  rule.last_port = *last;
  return true;
}

bool parse_host(std::string_view text, Rule& rule) {
  if (text == "*") {
    rule.kind = Kind::anything_public;
    return true;
  }
  const bool bracketed = text.starts_with('[') && text.ends_with(']');
  if (const auto range = AddressRange::parse(bracketed ? text.substr(1, text.size() - 2) : text)) {
    rule.kind = Kind::addresses;
    rule.range = *range;
    return true;
  }
  const bool wildcard = text.starts_with("*.");
  const auto name = canonical_name(text.substr(wildcard ? 2 : 0));
  if (!name) return false;
  rule.kind = wildcard ? Kind::subdomains : Kind::name;
  rule.name = wildcard ? "." + *name : *name;
  return true;
}

bool covers_host(const Rule& rule, const Rule& wanted) {
  // Only when it matters, since a guest can have this run for each rule as often as it likes.
  const auto wants_private = [&] { return wanted.kind == Kind::addresses && is_private(wanted.range); };
  switch (rule.kind) {
    case Kind::name:
      return wanted.kind == Kind::name && wanted.name == rule.name;
    case Kind::subdomains:
      return wanted.name.ends_with(rule.name);
    case Kind::addresses:
      // Whoever writes 0.0.0.0/0 means the internet, and not the host's loopback.
      return wanted.kind == Kind::addresses && rule.range.contains(wanted.range) &&
             (!wants_private() || is_private(rule.range));
    case Kind::anything_public:
      return !wants_private();
  }
  return false;
}

Verdict judge_rule(const Policy& policy, const Rule& wanted) {
  if (!covers(policy.allowed, wanted)) return Verdict::not_listed;
  return policy.limit && !covers(*policy.limit, wanted) ? Verdict::beyond_limit : Verdict::allowed;
}

Rule rule_for(const Address& address, uint16_t port) {
  return {.kind = Kind::addresses, .range = {address}, .first_port = port, .last_port = port};
}

}  // namespace

Rule Rule::parse(std::string_view text) {
  Rule rule;
  if (parse_host(text, rule)) return rule;
  if (const size_t colon = text.rfind(':'); colon != std::string_view::npos) {
    const std::string_view host = text.substr(0, colon);
    const bool unambiguous = host.starts_with('[') || host.find(':') == std::string_view::npos;
    if (unambiguous && parse_host(host, rule) && parse_ports(text.substr(colon + 1), rule)) return rule;
  }
  constexpr size_t quoted_bytes = 300;
  fail(ErrorCode::invalid_argument, "'", printable(text.substr(0, quoted_bytes)),
       "' is not HOST[:PORT]; write it like example.com, *.example.com:443, 10.1.0.0/16:8000-8999 or [fd00::1]:80");
}

std::optional<Destination> Destination::parse(std::string_view host, uint32_t port) {
  if (port == 0 || port > UINT16_MAX) return std::nullopt;
  if (const auto address = Address::parse(host))
    return Destination{address->text(), static_cast<uint16_t>(port), address};
  if (const auto name = canonical_name(host)) return Destination{*name, static_cast<uint16_t>(port)};
  return std::nullopt;
}

std::string_view explain(Verdict verdict) {
  switch (verdict) {
    case Verdict::allowed:
      return "it is on the allowlist";
    case Verdict::not_listed:
      return "it is not on the allowlist";
    case Verdict::beyond_limit:
      return "it is beyond the operator's limit";
    case Verdict::private_address:
      return "it resolves to a private address, which must be allowed too";
    case Verdict::malformed:
      return "it is not a host and a port";
    case Verdict::too_many:
      return "too many connections are open";
  }
  return {};
}

Verdict judge(const Policy& policy, const Destination& destination) {
  const uint16_t port = destination.port;
  if (destination.address) return judge_rule(policy, rule_for(*destination.address, port));
  return judge_rule(policy, {.name = destination.host, .first_port = port, .last_port = port});
}

Verdict judge(const Policy& policy, const Destination& destination, const Address& resolved) {
  const Verdict verdict = judge(policy, destination);
  if (verdict != Verdict::allowed || !is_private(resolved)) return verdict;
  const Verdict of_address = judge_rule(policy, rule_for(resolved, destination.port));
  return of_address == Verdict::not_listed ? Verdict::private_address : of_address;
}

bool covers(const Rules& rules, const Rule& wanted) {
  return std::ranges::any_of(rules, [&](const Rule& rule) {
    return rule.first_port <= wanted.first_port && wanted.last_port <= rule.last_port && covers_host(rule, wanted);
  });
}

}  // namespace forkd::network
