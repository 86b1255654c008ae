#include "forkd/command_relay.h"

#include "forkd/sandbox.h"
#include "proto/wire_limits.h"

namespace forkd::daemon {
namespace {

class CommandRelay : public std::enable_shared_from_this<CommandRelay> {
 public:
  CommandRelay(CallPtr call, const std::shared_ptr<pool::Vm>& vm) : call_(std::move(call)), vm_(vm) {}

  void start(proto::Command command) {
    input_open_ = command.open_stdin();
    detached_ = command.detach();
    proto::HostMessage request;
    *request.mutable_exec() = std::move(command);
    stream_ = vm_.lock()->agent().open(
        std::move(request), [self = shared_from_this()](proto::GuestMessage& message) { self->from_guest(message); });
  }

  void from_client(proto::Request& request) {
    proto::HostMessage message;
    if (request.has_data()) {
      take_input(request.data());
      message.mutable_data()->set_bytes(std::move(*request.mutable_data()->mutable_bytes()));
      message.mutable_data()->set_end(request.data().end());
    } else if (request.has_signal()) {
      message.mutable_signal()->set_number(request.signal().number());
    } else if (request.has_resize()) {
      message.mutable_resize()->set_rows(request.resize().rows());
      message.mutable_resize()->set_columns(request.resize().columns());
    } else {
      fail(ErrorCode::invalid_argument, "`boot_part` cannot continue a command");
    }
    to_guest(std::move(message));
  }

  void cancel() {
    if (const auto vm = vm_.lock()) vm->agent().cancel(stream_);
  }

 private:
  void take_input(const proto::Data& data) {
    if (data.channel() != proto::Data::STDIN || !input_open_) {
      fail(ErrorCode::invalid_argument, "the command's standard input is not open");
    }
    unpaid_input_ += data.bytes().size();
    if (data.bytes().size() > max_data_bytes || unpaid_input_ > stream_window_bytes) {
      fail(ErrorCode::invalid_argument, "input must come in pieces of at most ", format_size(max_data_bytes),
           ", and at most ", format_size(stream_window_bytes), " ahead of its credit");
    }
    input_open_ = !data.end();
  }

  // Only what is understood is passed on, and never a message that costs the guest nothing to repeat.
  void from_guest(proto::GuestMessage& message) {
    proto::Reply reply;
    bool final = true;
    if (message.has_error()) {
      reply.mutable_error()->set_code(message.error().code());
      reply.mutable_error()->set_message(message.error().message());
    } else if (message.has_exit()) {
      reply.mutable_exit()->set_status(message.exit().status());
      reply.mutable_exit()->set_signal(message.exit().signal());
      reply.mutable_exit()->set_timed_out(message.exit().timed_out());
    } else if (message.has_started() && !std::exchange(started_, true)) {
      reply.mutable_started()->set_pid(message.started().pid());
      final = detached_;
    } else if (message.has_credit() && message.credit().bytes() <= unpaid_input_) {
      unpaid_input_ -= message.credit().bytes();
      if (message.credit().bytes() > 0) reply.mutable_credit()->set_bytes(message.credit().bytes());
      final = false;
    } else if (message.has_data() && fits_output_window(message.data())) {
      unpaid_output_ += message.data().bytes().size();
      if (!message.data().bytes().empty()) {
        reply.mutable_data()->set_channel(message.data().channel());
        reply.mutable_data()->set_bytes(std::move(*message.mutable_data()->mutable_bytes()));
      }
      final = false;
    } else {
      return breach();
    }

    if (final) return call_->finish(std::move(reply));
    if (message.last()) return breach();
    const bool is_output = reply.has_data();
    if (reply.body_case() != proto::Reply::BODY_NOT_SET) call_->send(std::move(reply));
    if (is_output) call_->when_writable([self = shared_from_this()] { self->pay_for_output(); });
  }

  bool fits_output_window(const proto::Data& data) const {
    return (data.channel() == proto::Data::STDOUT || data.channel() == proto::Data::STDERR) &&
           data.bytes().size() <= max_data_bytes && unpaid_output_ + data.bytes().size() <= stream_window_bytes;
  }

  void breach() {
    constexpr std::string_view what = "its agent broke the protocol of a command";
    call_->finish(Error(ErrorCode::guest_failed, cat("the guest was stopped: ", what)));
    fail(ErrorCode::guest_failed, what);
  }

  // Each Credit wakes the guest, and most commands end before they need one.
  void pay_for_output() {
    if (unpaid_output_ < stream_window_bytes / 4) return;
    proto::HostMessage message;
    message.mutable_credit()->set_bytes(std::exchange(unpaid_output_, 0));
    to_guest(std::move(message));
  }

  void to_guest(proto::HostMessage message) {
    if (const auto vm = vm_.lock()) vm->agent().send(stream_, std::move(message));
  }

  CallPtr call_;
  std::weak_ptr<pool::Vm> vm_;
  uint64_t stream_ = 0;
  bool input_open_ = false;
  bool detached_ = false;
  bool started_ = false;
  size_t unpaid_input_ = 0;
  size_t unpaid_output_ = 0;
};

}  // namespace

Task<> relay_command(CallPtr call, std::shared_ptr<pool::Vm> vm, proto::Command command) {
  if (command.argv().empty()) fail(ErrorCode::invalid_argument, "the command is empty");
  check_environment(command.env());
  const auto relay = std::make_shared<CommandRelay>(call, vm);
  relay->start(std::move(command));
  try {
    for (;;) {
      std::optional<proto::Request> request = co_await call->next();
      if (!request) break;
      relay->from_client(*request);
    }
  } catch (const Error& error) {
    call->finish(error);
  }
  relay->cancel();
}

}  // namespace forkd::daemon
