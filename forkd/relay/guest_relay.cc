#include "forkd/relay/guest_relay.h"

#include "proto/wire_limits.h"

namespace forkd::daemon {

Task<> GuestRelay::run(proto::HostMessage request) {
  start(std::move(request));
  return pass_input();
}

void GuestRelay::start(proto::HostMessage request) {
  const auto self = shared_from_this();
  stream_ =
      vm_.lock()->agent().open(std::move(request), [self](proto::GuestMessage& message) { self->receive(message); });
}

Task<> GuestRelay::pass_input() {
  const auto self = shared_from_this();
  try {
    for (;;) {
      std::optional<proto::Request> next = co_await call_->next();
      if (!next) break;
      to_guest(from_client(*next));
    }
  } catch (const Error& error) {
    call_->finish(error);
  }
  if (const auto vm = vm_.lock()) vm->agent().cancel(stream_);
}

void GuestRelay::charge_input(size_t bytes) {
  unpaid_input_ += bytes;
  if (bytes > max_data_bytes || unpaid_input_ > stream_window_bytes) {
    fail(ErrorCode::invalid_argument, "input must come in pieces of at most ", format_size(max_data_bytes),
         ", and at most ", format_size(stream_window_bytes), " ahead of its credit");
  }
}

bool GuestRelay::charge_output(size_t bytes) {
  unpaid_output_ += bytes;
  return bytes <= max_data_bytes && unpaid_output_ <= stream_window_bytes;
}

void GuestRelay::receive(proto::GuestMessage& message) {
  const size_t unpaid_before = unpaid_output_;
  proto::Reply reply;
  Verdict verdict = Verdict::breach;
  if (message.has_error()) {
    reply.mutable_error()->set_code(message.error().code());
    // The probe guest sends a code alone.
    const std::string& text = message.error().message();
    reply.mutable_error()->set_message(text.empty() ? cat("the sandbox's agent cannot serve ", subject_) : text);
    verdict = Verdict::finish;
  } else if (!message.has_credit()) {
    verdict = from_guest(message, reply);
  } else if (const uint32_t bytes = message.credit().bytes(); bytes <= unpaid_input_) {
    unpaid_input_ -= bytes;
    if (bytes > 0) reply.mutable_credit()->set_bytes(bytes);
    verdict = Verdict::carry_on;
  }

  if (verdict == Verdict::finish) return call_->finish(std::move(reply));
  if (verdict == Verdict::breach || message.last()) {
    const std::string what = cat("its agent broke the protocol of ", subject_);
    call_->finish(Error(ErrorCode::guest_failed, cat("the guest was stopped: ", what)));
    fail(ErrorCode::guest_failed, what);
  }
  const bool is_output = unpaid_output_ > unpaid_before;
  if (reply.body_case() != proto::Reply::BODY_NOT_SET) call_->send(std::move(reply));
  if (is_output) call_->when_writable([self = shared_from_this()] { self->pay_for_output(); });
}

// Each Credit wakes the guest, and most calls end before they need one.
void GuestRelay::pay_for_output() {
  if (unpaid_output_ < stream_window_bytes / 4) return;
  proto::HostMessage message;
  message.mutable_credit()->set_bytes(std::exchange(unpaid_output_, 0));
  to_guest(std::move(message));
}

void GuestRelay::to_guest(proto::HostMessage message) {
  if (message.body_case() == proto::HostMessage::BODY_NOT_SET) return;
  if (const auto vm = vm_.lock()) vm->agent().send(stream_, std::move(message));
}

}  // namespace forkd::daemon
