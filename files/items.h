#pragma once

#include <functional>

#include "proto/files.pb.h"

// The items of a file call, and what they take of its window.
namespace forkd::files {

// Above what an item's framing and numbers take on the wire.
constexpr size_t item_overhead_bytes = 128;

size_t window_cost(const proto::FileItem& item);
size_t window_cost(const proto::FileItems& items);

// Whether the client sends items after this request.
inline bool takes_items(const proto::FileRequest& request) {
  return request.has_write() || request.has_write_tree();
}

// Gathers items into messages, so that a small file does not cost a message of its own.
class ItemSender {
 public:
  using Send = std::function<void(proto::FileItems)>;

  ItemSender(size_t max_cost, Send send) : max_cost_(max_cost), send_(std::move(send)) {}

  void add(proto::FileInfo entry);
  void add(proto::FileChange change);
  void add_contents(std::string_view bytes);
  // Reads to the end. `path` names the descriptor in errors.
  void add_contents_of(int fd, std::string_view path);

  void flush();
  // Sends the last message, with `end`.
  void end();

 private:
  void add_item(proto::FileItem item);

  size_t max_cost_;
  Send send_;
  proto::FileItems pending_;
  size_t pending_cost_ = 0;
  std::string buffer_;
};

}  // namespace forkd::files
