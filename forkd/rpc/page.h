#pragma once

#include <algorithm>
#include <string_view>
#include <utility>
#include <vector>

#include "proto/api.pb.h"

namespace forkd::daemon {

// An item's time of creation, and its ID.
using ListPlace = std::pair<uint64_t, std::string_view>;

// Leaves only the items of the page, in its order. Returns whether its limit has left any out.
template <typename Item, typename PlaceOf>
bool cut_to_page(std::vector<Item>& items, const proto::Page& page, PlaceOf place_of) {
  const auto precedes = [&](const ListPlace& left, const ListPlace& right) {
    return page.newest_first() ? right < left : left < right;
  };
  if (!page.after_id().empty()) {
    const ListPlace last(page.after_created_unix_ns(), page.after_id());
    std::erase_if(items, [&](const Item& item) { return !precedes(last, place_of(item)); });
  }
  std::ranges::sort(items, precedes, place_of);
  const bool more = page.limit() != 0 && items.size() > page.limit();
  if (more) items.erase(items.begin() + page.limit(), items.end());
  return more;
}

// The same for a list of sandboxes or snapshots.
template <typename Message>
bool cut_to_page(google::protobuf::RepeatedPtrField<Message>& list, const proto::Page& page) {
  std::vector<Message*> items(list.pointer_begin(), list.pointer_end());
  const bool more =
      cut_to_page(items, page, [](const Message* item) { return ListPlace(item->created_unix_ns(), item->id()); });
  google::protobuf::RepeatedPtrField<Message> kept;
  for (Message* item : items) *kept.Add() = std::move(*item);
  list.Swap(&kept);
  return more;
}

}  // namespace forkd::daemon
