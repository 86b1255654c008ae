#include "forkd/e2b/list_routes.h"

#include <algorithm>
#include <deque>
#include <set>

#include "forkd/e2b/array_response.h"
#include "forkd/e2b/text.h"

namespace forkd::e2b {
namespace {

constexpr uint64_t default_page_items = 100, no_limit = UINT64_MAX;

// An item's time of creation and its ID, by which lists are sorted.
using Place = std::pair<uint64_t, std::string>;

struct ListEntry {
  Place place;
  std::string json;
};

// What a route wants of a list of sandboxes or snapshots. Both functions run on the converter's thread.
template <typename Item>
struct ListQuery {
  proto::Request request;
  std::function<bool(const Item&)> matches;
  std::function<json::object(const Item&)> describe;
};

// Reads the matching items of a list from the daemon, page by page.
template <typename Item>
class ListReader {
 public:
  ListReader(Context& context, ListQuery<Item> query, bool newest_first, uint64_t expected_items)
      : context_(context), query_(std::move(query)), page_items_(max_page_items) {
    // Each page of snapshots costs the daemon a walk over all of them.
    if (of_sandboxes) page_items_ = std::min(expected_items, max_page_items);
    page().set_newest_first(newest_first);
  }

  // Goes on with the items that follow this place.
  Task<> seek(Place after) {
    describes_ = false;
    while (in_page_) co_await read_part();
    entries_.clear();
    ask_after(after.first, after.second);
    describes_ = more_ = true;
  }

  // Until the next seek(), entries may come without their JSON.
  void read_places_only() { describes_ = false; }

  // Returns nothing at the end of the list.
  Task<std::optional<ListEntry>> next() {
    while (entries_.empty()) {
      if (!in_page_ && !more_) co_return std::nullopt;
      if (!in_page_) co_await open_page();
      co_await read_part();
    }
    std::optional<ListEntry> entry = std::move(entries_.front());
    entries_.pop_front();
    co_return entry;
  }

 private:
  static constexpr uint64_t max_page_items = 1000;
  static constexpr bool of_sandboxes = std::is_same_v<Item, proto::Sandbox>;

  proto::Page& page() {
    proto::Request& request = query_.request;
    return of_sandboxes ? *request.mutable_list_sandboxes()->mutable_page()
                        : *request.mutable_list_snapshots()->mutable_page();
  }

  static const auto& items_in(const proto::Reply& reply) {
    if constexpr (of_sandboxes) {
      return reply.sandboxes().sandboxes();
    } else {
      return reply.snapshots().snapshots();
    }
  }

  void ask_after(uint64_t created_unix_ns, const std::string& id) {
    page().set_after_created_unix_ns(created_unix_ns);
    page().set_after_id(id);
  }

  Task<> open_page() {
    page().set_limit(page_items_);
    // If another page is needed, the filter has left out much of this one.
    page_items_ = std::min(2 * page_items_, max_page_items);
    in_page_ = true;
    return context_.link.open(query_.request);
  }

  // A part can have thousands of labels, which would hold up the loop's other connections. A tenant has one part at
  // the converter at a time, so that it cannot hold up other tenants' lists either.
  Task<> read_part() {
    const std::string_view frame = co_await context_.link.next_frame();
    const Semaphore::Permit turn = co_await context_.load.list_conversions.acquire();
    const std::function<void()> job = [this, frame] { convert(frame); };
    co_await call_on(context_.list_converter, job);
  }

  void convert(std::string_view frame) {
    const std::optional<proto::Reply> reply = context_.link.decode(frame);
    if (!reply) return;
    for (const Item& item : items_in(*reply)) {
      ask_after(item.created_unix_ns(), item.id());
      if (!query_.matches(item)) continue;
      entries_.push_back({Place(item.created_unix_ns(), item.id()), describes_ ? to_text(query_.describe(item)) : ""});
    }
    in_page_ = !reply->last();
    more_ = reply->sandboxes().more() || reply->snapshots().more();
  }

  Context& context_;
  ListQuery<Item> query_;
  uint64_t page_items_;
  std::deque<ListEntry> entries_;
  bool describes_ = true;
  bool in_page_ = false;  // The daemon has yet to send the last part of a page.
  bool more_ = true;
};

// A page's token is the place of its last item, so it stays valid whatever comes and goes meanwhile.
void add_next_token(ArrayResponse& response, const Place& last) {
  response.add_field("X-Next-Token", cat(last.first, "-", last.second));
}

Place place_in_token(const std::string& token) {
  const std::vector<std::string> parts = split(token, '-');
  const std::optional<uint64_t> created = parts.size() == 2 ? parse_number<uint64_t>(parts[0]) : std::nullopt;
  if (!created) refuse(Status::bad_request, "`nextToken` is malformed");
  return {*created, as_utf8(parts[1])};
}

template <typename Item>
Task<> respond_with_page(const ControlRequest& control, ListQuery<Item> query, uint64_t default_limit) {
  const std::string order = control.query("order");
  if (!order.empty() && order != "asc" && order != "desc") refuse(Status::bad_request, "`order` is asc or desc");
  const bool newest_first = order != "asc";
  const uint64_t limit = control.query_number("limit", default_limit);
  if (limit == 0) refuse(Status::bad_request, "`limit` must be at least 1");
  // One item beyond the limit shows that there is a next page.
  ListReader<Item> reader(control.context, std::move(query), newest_first, limit == no_limit ? limit : limit + 1);
  if (const std::string token = control.query("nextToken"); !token.empty()) {
    const Place after = place_in_token(token);
    co_await reader.seek(after);
  }

  ArrayResponse response(control.context.exchange, Status::ok);
  Place last;
  uint64_t count = 0;
  std::optional<ListEntry> entry = co_await reader.next();
  // The token goes in the response's head, so nothing can be sent before the end of the page is known.
  for (; entry && count < limit && !response.full(); ++count) {
    response.add(entry->json);
    last = entry->place;
    if (limit == no_limit && response.full()) co_await response.flush();
    entry = co_await reader.next();
  }
  // So the rest of a page that is too long to hold is read twice: to find its end, and then to send it.
  const Place last_held = last;
  std::set<Place> rest;
  reader.read_places_only();
  for (; entry && count < limit; ++count) {
    last = *rest.insert(entry->place).first;
    entry = co_await reader.next();
  }
  if (entry) add_next_token(response, last);
  if (!rest.empty()) co_await reader.seek(last_held);
  while (!rest.empty()) {
    if (response.full()) co_await response.flush();
    entry = co_await reader.next();
    if (!entry || (newest_first ? entry->place < last : last < entry->place)) break;
    if (rest.erase(entry->place) != 0) response.add(entry->json);
  }
  co_await response.finish();
}

}  // namespace

Task<> list_sandboxes(const ControlRequest& control) {
  const Context& context = control.context;
  ListQuery<proto::Sandbox> query;
  auto& labels = *query.request.mutable_list_sandboxes()->mutable_labels();
  // The parameter is a query of its own, whose names and values the SDKs have encoded once more.
  std::string metadata;
  for (const std::string& pair : split(control.query("metadata"), '&')) metadata += pair + "&";
  for (const auto& [name, value] : http::parse_query(metadata)) {
    labels[as_utf8(http::percent_decoded(name))] = as_utf8(http::percent_decoded(value));
  }
  const std::vector<std::string> states = split(control.version_2 ? control.query("state") : "running", ',');
  for (const std::string& state : states) {
    if (state != "running" && state != "paused") refuse(Status::bad_request, "a `state` is running or paused");
  }
  const std::string after = control.query("startedAfter"), snapshot = control.query("template");
  const uint64_t earliest_ns = after.empty() ? 0 : parse_time(after);

  query.matches = [&context, states, snapshot, earliest_ns](const proto::Sandbox& sandbox) {
    const bool in_state =
        states.empty() || std::ranges::count(states, seems_running(sandbox) ? "running" : "paused") > 0;
    const bool of_template =
        snapshot.empty() || shown_name(snapshot, context.tenant) == shown_name(sandbox.snapshot(), context.tenant);
    return in_state && of_template && sandbox.created_unix_ns() >= earliest_ns;
  };
  query.describe = [&context](const proto::Sandbox& sandbox) { return describe_sandbox(sandbox, context.settings); };
  return respond_with_page(control, std::move(query), control.version_2 ? default_page_items : no_limit);
}

Task<> list_snapshots(const ControlRequest& control) {
  const std::string& tenant = control.context.tenant;
  ListQuery<proto::Snapshot> query;
  query.matches = [&tenant, sandbox = control.query("sandboxID"),
                   name = control.query("name")](const proto::Snapshot& snapshot) {
    const auto has_name = [&](const std::string& each) {
      return shown_name(each, tenant) == name || shown_name(each, tenant).starts_with(name + ":");
    };
    // Public snapshots, which are E2B's templates, come without their sandbox.
    if (snapshot.names().empty() || snapshot.sandbox_id().empty()) return false;
    if (!sandbox.empty() && snapshot.sandbox_id() != sandbox) return false;
    return name.empty() || std::ranges::any_of(snapshot.names(), has_name);
  };
  query.describe = [&tenant](const proto::Snapshot& snapshot) { return describe_snapshot(snapshot, tenant); };
  return respond_with_page(control, std::move(query), default_page_items);
}

}  // namespace forkd::e2b
