#include "guest-init/files/file_stream.h"

#include <sys/socket.h>

#include <array>
#include <csignal>

#include "base/error.h"
#include "base/packet_socket.h"
#include "files/items.h"

namespace forkd::guest {

FileStream::FileStream(const Services& services, uint64_t number, const proto::FileRequest& request)
    : Stream(services.streams, number),
      reaper_(services.reaper),
      watches_(services.watches),
      watch_name_(request.watch().keep_as()),
      input_open_(files::takes_items(request)),
      cleans_up_(request.has_write_tree()),
      worker_(start_file_worker(request, services.workload)),
      input_(duplicate(worker_.socket.get())),
      input_watch_(services.loop, Watch::For::writing, guarded([this] { flush_input(); })),
      output_watch_(services.loop, Watch::For::reading, guarded([this] { read_output(); })) {
  watch_output();
  reaper_.expect(worker_.pid, [this](int) { reaped_ = true; });
}

FileStream::~FileStream() {
  std::erase_if(watches_, [this](const auto& entry) { return entry.second == this; });
  if (reaped_) return;
  reaper_.forget(worker_.pid);
  // Closing is not enough while another child holds the descriptor.
  ::shutdown(worker_.socket.get(), SHUT_RDWR);
  // A worker that writes a tree soon sees the socket close, and removes its unfinished file.
  if (!cleans_up_) ::kill(worker_.pid, SIGKILL);
}

void FileStream::on_message(const proto::HostMessage& message) {
  if (!message.has_file_items() || !input_open_) fail(ErrorCode::invalid_argument, "this file call takes no input");
  const proto::FileItems& items = message.file_items();
  const size_t cost = files::window_cost(items);
  if (cost == 0 && !items.end()) return;
  if (queued_cost_ + cost > stream_window_bytes) {
    fail(ErrorCode::invalid_argument, "received more than ", stream_window_bytes, " bytes of input ahead of credit");
  }
  input_open_ = !items.end();
  queued_.push_back({.packet = items.SerializeAsString(), .cost = cost});
  queued_cost_ += cost;
  flush_input();
}

void FileStream::flush_input() {
  size_t consumed = 0;
  // What a worker that has failed cannot take is dropped. Its error is on the way.
  while (!queued_.empty() && send_packet(input_.get(), queued_.front().packet, Wait::no) != Transfer::would_block) {
    consumed += queued_.front().cost;
    queued_.pop_front();
  }
  queued_cost_ -= consumed;
  if (consumed > 0) send_credit(consumed);
  queued_.empty() ? input_watch_.stop() : input_watch_.start(input_.get());
}

std::optional<proto::GuestMessage> FileStream::take_output() {
  // Left unwritten, so that a short message dirties one page of it.
  std::array<char, data_chunk_bytes + kib> buffer;  // NOLINT(cppcoreguidelines-pro-type-member-init)
  const Packet packet = receive_packet(worker_.socket.get(), buffer, Wait::no);
  if (packet.outcome == Transfer::would_block) return {};
  proto::GuestMessage message;
  if (packet.outcome == Transfer::closed ||
      !message.ParseFromArray(packet.bytes.data(), static_cast<int>(packet.bytes.size()))) {
    fail(ErrorCode::guest_failed, "the process that served this file call was killed, perhaps for lack of memory");
  }
  return message;
}

void FileStream::read_output() {
  std::optional<proto::GuestMessage> message = take_output();
  if (!message) return;
  send_within_window(*message, files::window_cost(message->file_items()));
  if (message->last()) return retire();
  watch_name_.empty() ? watch_output() : register_watch();
}

void FileStream::register_watch() {
  // Each watch takes one of its user's 128 inotify instances.
  constexpr size_t max_watches = 64;
  constexpr size_t max_name_bytes = 64;
  if (watch_name_.size() > max_name_bytes) {
    fail(ErrorCode::invalid_argument, "a watch's name has at most ", max_name_bytes, " bytes");
  }
  if (watches_.size() >= max_watches) {
    fail(ErrorCode::exhausted, "the sandbox keeps ", max_watches, " watches already: stop one");
  }
  if (!watches_.emplace(watch_name_, this).second) fail(ErrorCode::conflict, "a watch has that name already");
  output_watch_.stop();
  send_done();
}

void FileStream::poll(const NamedWatches& watches, uint64_t number, const proto::FileRequest::PollWatch& request) {
  const auto found = watches.find(request.name());
  if (found == watches.end()) fail(ErrorCode::not_found, "the sandbox keeps no watch of that name");
  FileStream& watch = *found->second;
  watch.reconnect(number);
  if (!request.stop()) return watch.guarded([&watch] { watch.pass_changes(); })();
  watch.send_done();
  watch.retire();
}

void FileStream::pass_changes() {
  while (!watch_ended_ && window_bytes() >= data_chunk_bytes) {
    std::optional<proto::GuestMessage> message = take_output();
    if (!message) break;
    // Its folder has gone. The name stays until its owner stops it.
    watch_ended_ = message->has_done();
    if (watch_ended_) break;
    send_within_window(*message, files::window_cost(message->file_items()));
    if (message->last()) return retire();
  }
  send_done();
}

void FileStream::watch_output() {
  window_bytes() >= data_chunk_bytes ? output_watch_.start(worker_.socket.get()) : output_watch_.stop();
}

}  // namespace forkd::guest
