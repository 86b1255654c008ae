#pragma once

#include <list>

#include "base/error.h"
#include "guest-init/runtime/stream.h"

namespace forkd::guest {

// A further call about work that has a stream of its own. It stays in its owner's list for as long as it is open.
class SideStream final : public Stream {
 public:
  using List = std::list<SideStream*>;

  // `on_change` runs when its window has grown, or the host has dropped it.
  static SideStream& open(StreamTable& table, uint64_t number, List& list, Callback on_change) {
    auto stream = std::make_unique<SideStream>(table, number, list, std::move(on_change));
    SideStream& opened = *list.emplace_back(stream.get());
    table.add(std::move(stream));
    return opened;
  }

  SideStream(StreamTable& table, uint64_t number, List& list, Callback on_change)
      : Stream(table, number), list_(list), on_change_(std::move(on_change)) {}

  using Stream::send;
  using Stream::send_data;
  using Stream::window_bytes;

  void finish(proto::GuestMessage message) {
    message.set_last(true);
    send(message);
    leave();
  }

  proto::SteerRequest waiting_input;

 private:
  void on_message(const proto::HostMessage& /*message*/) override {
    fail(ErrorCode::conflict, "only the client that attached first can send to a command; use `steer` or `kill`");
  }
  void on_credit() override { on_change_(); }
  void on_abort() override {
    leave();
    on_change_();
  }
  void on_forgotten() override { on_abort(); }

  void leave() {
    list_.remove(this);
    retire();
  }

  List& list_;
  Callback on_change_;
};

}  // namespace forkd::guest
