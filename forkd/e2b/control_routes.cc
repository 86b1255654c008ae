// The routes that E2B serves at api.DOMAIN.

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/number.h"
#include "base/random.h"
#include "forkd/e2b/context.h"
#include "forkd/http/encoding.h"
#include "forkd/e2b/sandbox_json.h"

namespace forkd::http {
namespace {

using namespace std::chrono_literals;

// A request for a control route.
struct Order {
  Context& context;
  std::string subject;  // What the route's * stands for.
  bool version_2;
  Members body;

  uint64_t ttl_ms() const { return ttl_ms_of(body, version_2 ? 300s : 15s); }
  std::string query(const std::string& name) const { return context.exchange.query(name); }
  Task<proto::Reply> call(proto::Request request) const { return context.link.call(std::move(request)); }
  Task<proto::Sandbox> inspect() const { return context.link.inspect(subject); }
  Task<> respond(Status status, const json::value& value) const {
    return context.exchange.respond(status, to_text(value));
  }
  Task<> respond() const { return context.exchange.respond(Status::no_content); }
};

Task<json::value> with_tokens(const Order& order, const proto::Sandbox& sandbox) {
  proto::Request request;
  request.mutable_tokens()->set_sandbox(sandbox.id());
  const proto::Reply reply = co_await order.call(request);
  json::object info = describe_sandbox(sandbox, order.context.settings);
  info["envdAccessToken"] = reply.tokens().sandbox_token();
  info["trafficAccessToken"] = reply.tokens().port_token();
  co_return json::value(std::move(info));
}

Task<> respond_with_sandbox(const Order& order, Status status, const proto::Sandbox& sandbox) {
  const json::value info = co_await with_tokens(order, sandbox);
  co_await order.respond(status, info);
}

Task<proto::Reply> set_ttl(const Order& order, uint64_t ttl_ms) {
  proto::Request request;
  request.mutable_update()->set_sandbox(order.subject);
  request.mutable_update()->set_ttl_ms(ttl_ms);
  return order.call(std::move(request));
}

// Nothing if it has no end.
std::optional<uint64_t> time_left_ms(const proto::Sandbox& sandbox) {
  if (sandbox.expires_unix_ns() == 0) return {};
  const std::chrono::nanoseconds left(static_cast<int64_t>(sandbox.expires_unix_ns() - unix_time_ns()));
  return std::max<int64_t>(std::chrono::ceil<std::chrono::milliseconds>(left).count(), 1);
}

Task<> create_sandbox(const Order& order) {
  proto::Request request;
  proto::CreateRequest& create = *request.mutable_create();
  create.set_snapshot(order.body.text("templateID"));
  if (create.snapshot().empty()) refuse(Status::bad_request, "`templateID` must name a snapshot");
  create.set_idempotency_key(as_utf8(order.context.exchange.request().field("idempotency-key")));
  *create.mutable_options() = options_of(order.body, order.context.settings);
  create.mutable_options()->set_ttl_ms(order.ttl_ms());
  const proto::Reply reply = co_await order.call(request);
  co_await respond_with_sandbox(order, Status::created, reply.sandbox());
}

Task<> show_sandbox(const Order& order) {
  const proto::Sandbox sandbox = co_await order.inspect();
  co_await respond_with_sandbox(order, Status::ok, sandbox);
}

Task<> kill_sandbox(const Order& order) {
  // The daemon takes the removal of one that has timed out for a success.
  co_await order.inspect();
  proto::Request request;
  request.mutable_remove()->set_id(order.subject);
  co_await order.call(request);
  co_await order.respond();
}

Task<proto::Reply> wake_sandbox(const Order& order) {
  proto::Request lifetime;
  proto::UpdateRequest& update = *lifetime.mutable_update();
  update.set_sandbox(order.subject);
  update.set_ttl_ms(order.ttl_ms());
  if (const std::optional<bool> pauses = order.body.flag("autoPause")) {
    update.set_on_timeout(*pauses ? proto::ON_TIMEOUT_PAUSE : proto::ON_TIMEOUT_REMOVE);
  }
  proto::Request resume;
  resume.mutable_resume()->set_id(order.subject);
  co_await order.call(resume);
  // Only now, since a TTL would remove a sandbox that failed to resume.
  co_return co_await order.call(lifetime);
}

Task<> connect_to_sandbox(const Order& order) {
  require_memory(order.body, "memory");
  if (order.body.has("memoryMB") || order.body.has("cpuCount")) refuse_unsupported("resizing a sandbox");
  const uint64_t ttl_ms = order.ttl_ms();
  proto::Reply reply;
  *reply.mutable_sandbox() = co_await order.inspect();
  // A running sandbox's time is never shortened. One that pauses at its timeout starts its TTL anew when it resumes,
  // and the old one could run out at once.
  const bool needs_ttl = seems_running(reply.sandbox()) ? time_left_ms(reply.sandbox()).value_or(ttl_ms) < ttl_ms
                                                        : reply.sandbox().on_timeout() == proto::ON_TIMEOUT_PAUSE;
  if (needs_ttl) reply = co_await set_ttl(order, ttl_ms);
  // The update has waited for any pause that was under way.
  const bool was_paused = !seems_running(reply.sandbox());
  if (was_paused) reply = co_await wake_sandbox(order);
  co_await respond_with_sandbox(order, was_paused ? Status::created : Status::ok, reply.sandbox());
}

Task<> resume_sandbox(const Order& order) {
  const proto::Sandbox sandbox = co_await order.inspect();
  if (seems_running(sandbox)) refuse(Status::conflict, "sandbox ", order.subject, " is running already");
  co_await connect_to_sandbox(order);
}

Task<> pause_sandbox(const Order& order) {
  require_memory(order.body, "memory");
  const proto::Sandbox sandbox = co_await order.inspect();
  if (!seems_running(sandbox)) refuse(Status::conflict, "sandbox ", order.subject, " is paused already");
  // E2B keeps a paused sandbox for good. The TTL goes first, since it could run out during the pause.
  const auto left_ms = sandbox.on_timeout() == proto::ON_TIMEOUT_REMOVE ? time_left_ms(sandbox) : std::nullopt;
  if (left_ms) co_await set_ttl(order, 0);
  proto::Request request;
  request.mutable_pause()->set_id(order.subject);
  std::exception_ptr failure;
  try {
    co_await order.call(request);
  } catch (const Error&) {
    failure = std::current_exception();
  }
  if (!failure) co_return co_await order.respond();
  if (left_ms) co_await set_ttl(order, *left_ms);
  std::rethrow_exception(failure);
}

Task<proto::Sandbox> require_running(const Order& order) {
  proto::Sandbox sandbox = co_await order.inspect();
  if (!seems_running(sandbox)) refuse(Status::conflict, "sandbox ", order.subject, " is paused; connect to it first");
  co_return sandbox;
}

Task<> set_timeout(const Order& order) {
  if (!order.body.has("timeout")) refuse(Status::bad_request, "`timeout` must give the seconds from now");
  // A TTL would remove a paused sandbox.
  co_await require_running(order);
  co_await set_ttl(order, order.ttl_ms());
  co_await order.respond();
}

Task<> refresh_sandbox(const Order& order) {
  constexpr std::chrono::milliseconds least = 15s;
  const uint64_t ttl_ms =
      std::max<std::chrono::milliseconds>(least, std::chrono::seconds(order.body.count("duration").value_or(0)))
          .count();
  const proto::Sandbox sandbox = co_await require_running(order);
  if (time_left_ms(sandbox).value_or(ttl_ms) < ttl_ms) co_await set_ttl(order, ttl_ms);
  co_await order.respond();
}

Task<> fork_sandbox(const Order& order) {
  proto::Request request;
  proto::BranchRequest& branch = *request.mutable_branch();
  branch.set_sandbox(order.subject);
  branch.set_count(order.body.count("count").value_or(1));
  if (branch.count() == 0) refuse(Status::bad_request, "`count` must be at least 1");
  branch.mutable_options()->set_ttl_ms(order.ttl_ms());
  const proto::Reply reply = co_await order.call(request);
  json::value results = json::array();
  for (const proto::Sandbox& sandbox : reply.sandboxes().sandboxes()) {
    json::value info = co_await with_tokens(order, sandbox);
    results.get_array().emplace_back(nullptr).emplace_object()["sandbox"] = std::move(info);
  }
  co_await order.respond(Status::created, results);
}

Task<> set_network(const Order& order) {
  proto::Request request;
  request.mutable_update()->set_sandbox(order.subject);
  *request.mutable_update()->mutable_allow()->mutable_rules() =
      allowlist_of(order.body, order.body.flag("allow_internet_access"), order.context.settings);
  co_await order.call(request);
  co_await order.respond();
}

uint64_t query_number(const Order& order, const std::string& name, uint64_t fallback) {
  const std::string text = order.query(name);
  const auto number = text.empty() ? fallback : parse_number<uint64_t>(text);
  if (!number) refuse(Status::bad_request, "the parameter `", name, "` must be a whole number");
  return *number;
}

// The daemon keeps no history, so this takes one sample.
Task<> show_usage(const Order& order) {
  constexpr auto sampling_time = 200ms;
  const uint64_t now = unix_time_ns() / std::nano::den;
  // The SDKs round to seconds.
  const bool wanted = query_number(order, "start", 0) <= now + 1 && query_number(order, "end", now) >= now - 1;
  json::value samples = json::array();
  const proto::Sandbox earlier = co_await order.inspect();
  if (wanted && seems_running(earlier)) {
    const Clock::time_point start = Clock::now();
    co_await sleep_for(sampling_time);
    const proto::Sandbox sandbox = co_await order.inspect();
    samples.get_array().push_back(describe_usage(sandbox, earlier, Clock::now() - start));
  }
  co_await order.respond(Status::ok, samples);
}

// Sorts by age. A page's token is the place of its last item, so it holds whatever comes and goes meanwhile.
template <typename Item, typename Describe>
Task<> respond_with_page(const Order& order, std::vector<const Item*> items, uint64_t default_limit,
                         Describe describe) {
  const std::string direction = order.query("order");
  if (!direction.empty() && direction != "asc" && direction != "desc")
    refuse(Status::bad_request, "`order` is asc or desc");
  const uint64_t limit = query_number(order, "limit", default_limit);
  if (limit == 0) refuse(Status::bad_request, "`limit` must be at least 1");

  using Place = std::pair<uint64_t, std::string>;
  const auto place_of = [](const Item* item) { return Place(item->created_unix_ns(), item->id()); };
  const auto precedes = [&](const Place& left, const Place& right) {
    return direction == "asc" ? left < right : right < left;
  };
  if (const std::string token = order.query("nextToken"); !token.empty()) {
    const std::vector<std::string> parts = split(token, '-');
    if (parts.size() != 2 || !parse_number<uint64_t>(parts[0])) refuse(Status::bad_request, "`nextToken` is malformed");
    const Place last(*parse_number<uint64_t>(parts[0]), parts[1]);
    std::erase_if(items, [&](const Item* item) { return !precedes(last, place_of(item)); });
  }
  std::ranges::sort(items, precedes, place_of);
  Fields fields;
  if (items.size() > limit) {
    items.resize(limit);
    fields.emplace_back("X-Next-Token", cat(items.back()->created_unix_ns(), "-", items.back()->id()));
  }
  json::array page;
  for (const Item* item : items) page.push_back(describe(*item));
  return order.context.exchange.respond(Status::ok, to_text(std::move(page)), std::move(fields));
}

constexpr uint64_t default_page_items = 100;

Task<> list_sandboxes(const Order& order) {
  const Context& context = order.context;
  proto::Request request;
  auto& labels = *request.mutable_list_sandboxes()->mutable_labels();
  // The parameter is a query of its own, whose names and values the SDKs have encoded once more.
  for (const auto& [name, value] : parse_query(order.query("metadata"))) {
    labels[as_utf8(percent_decoded(name))] = as_utf8(percent_decoded(value));
  }
  const std::vector<std::string> states = split(order.version_2 ? order.query("state") : "running", ',');
  for (const std::string& state : states) {
    if (state != "running" && state != "paused") refuse(Status::bad_request, "a `state` is running or paused");
  }
  const std::string after = order.query("startedAfter"), snapshot = order.query("template");
  const uint64_t earliest_ns = after.empty() ? 0 : parse_time(after);

  const proto::Reply reply = co_await order.call(request);
  std::vector<const proto::Sandbox*> matching;
  for (const proto::Sandbox& sandbox : reply.sandboxes().sandboxes()) {
    if (!states.empty() && std::ranges::count(states, seems_running(sandbox) ? "running" : "paused") == 0) continue;
    if (!snapshot.empty() && shown_name(snapshot, context.tenant) != shown_name(sandbox.snapshot(), context.tenant))
      continue;
    if (sandbox.created_unix_ns() >= earliest_ns) matching.push_back(&sandbox);
  }
  const auto describe = [&](const proto::Sandbox& sandbox) { return describe_sandbox(sandbox, context.settings); };
  co_await respond_with_page(order, matching, order.version_2 ? default_page_items : UINT64_MAX, describe);
}

Task<> create_snapshot(const Order& order) {
  require_memory(order.body, "memory");
  const std::string name = order.body.text("name");
  proto::Request request;
  request.mutable_commit()->set_sandbox(order.subject);
  request.mutable_commit()->set_name(name.empty() ? "snapshot-" + random_id() : name);
  const proto::Reply reply = co_await order.call(request);
  if (reply.snapshot().names().empty()) refuse(Status::conflict, "another request has taken the snapshot's name");
  const json::value info = describe_snapshot(reply.snapshot(), order.context.tenant);
  co_await order.respond(Status::created, info);
}

Task<> list_snapshots(const Order& order) {
  const std::string& tenant = order.context.tenant;
  const std::string sandbox = order.query("sandboxID"), name = order.query("name");
  const auto has_name = [&](const std::string& each) {
    return shown_name(each, tenant) == name || shown_name(each, tenant).starts_with(name + ":");
  };
  proto::Request request;
  request.mutable_list_snapshots();
  const proto::Reply reply = co_await order.call(request);
  std::vector<const proto::Snapshot*> matching;
  for (const proto::Snapshot& snapshot : reply.snapshots().snapshots()) {
    // Public ones, which are E2B's templates, come without their sandbox.
    if (snapshot.names().empty() || snapshot.sandbox_id().empty()) continue;
    if (!sandbox.empty() && snapshot.sandbox_id() != sandbox) continue;
    if (name.empty() || std::ranges::any_of(snapshot.names(), has_name)) matching.push_back(&snapshot);
  }
  const auto describe = [&](const proto::Snapshot& snapshot) { return describe_snapshot(snapshot, tenant); };
  co_await respond_with_page(order, matching, default_page_items, describe);
}

Task<> delete_snapshot(const Order& order) {
  proto::Request request;
  request.mutable_remove_snapshot()->set_name(order.subject);
  co_await order.call(request);
  co_await order.respond();
}

Task<> show_template(const Order& order) {
  proto::Request request;
  request.mutable_inspect_snapshot()->set_name(order.subject);
  const proto::Reply reply = co_await order.call(request);
  const auto is_public = [](const std::string& name) { return name.find('@') == std::string::npos; };
  json::value info = json::object();
  info.get_object()["templateID"] = order.subject;
  info.get_object()["public"] = std::ranges::any_of(reply.snapshot().names(), is_public);
  co_await order.respond(Status::ok, info);
}

struct Route {
  std::string_view method;
  std::string_view path;  // Each also answers under /v2.
  Task<> (*serve)(const Order&);
};

constexpr std::array routes{
    Route{"POST", "sandboxes", create_sandbox},
    Route{"GET", "sandboxes", list_sandboxes},
    Route{"GET", "sandboxes/*", show_sandbox},
    Route{"DELETE", "sandboxes/*", kill_sandbox},
    Route{"POST", "sandboxes/*/connect", connect_to_sandbox},
    Route{"POST", "sandboxes/*/resume", resume_sandbox},
    Route{"POST", "sandboxes/*/pause", pause_sandbox},
    Route{"POST", "sandboxes/*/timeout", set_timeout},
    Route{"POST", "sandboxes/*/refreshes", refresh_sandbox},
    Route{"POST", "sandboxes/*/fork", fork_sandbox},
    Route{"POST", "sandboxes/*/snapshots", create_snapshot},
    Route{"GET", "sandboxes/*/metrics", show_usage},
    Route{"PUT", "sandboxes/*/network", set_network},
    Route{"GET", "snapshots", list_snapshots},
    Route{"DELETE", "templates/*", delete_snapshot},
    Route{"GET", "templates/aliases/*", show_template},
};

// What the route's * stands for, if the path is the route's.
std::optional<std::string> match_route(const Route& route, const std::vector<std::string>& segments) {
  const std::vector<std::string> pattern = split(route.path, '/');
  if (pattern.size() != segments.size()) return {};
  std::string subject;
  for (size_t index = 0; index < pattern.size(); ++index) {
    if (pattern[index] == "*") {
      subject = as_utf8(percent_decoded(segments[index]));
    } else if (pattern[index] != segments[index]) {
      return {};
    }
  }
  return subject;
}

}  // namespace

Task<> serve_control(Context& context) {
  const std::string& method = context.exchange.request().method;
  const std::string& path = context.exchange.path();
  std::vector<std::string> segments = split(path, '/');
  const bool version_2 = !segments.empty() && segments.front() == "v2";
  if (version_2) segments.erase(segments.begin());
  // E2B has routes of these names, which are neither a sandbox's nor a template's.
  const bool reserved = path == "/sandboxes/metrics" || path == "/templates/tags";
  for (const Route& route : routes) {
    const std::optional<std::string> subject = match_route(route, segments);
    if (!subject || route.method != method || reserved) continue;
    if (route.path.starts_with("sandboxes/")) require_sandbox_id(*subject);
    const std::string body = co_await context.exchange.read_all(max_json_bytes);
    const Order order{context, *subject, version_2, Members::parse(body)};
    co_return co_await route.serve(order);
  }
  // Not 404, which the SDKs would take for a missing sandbox.
  refuse_unsupported(method, " ", printable(path));
}

}  // namespace forkd::http
