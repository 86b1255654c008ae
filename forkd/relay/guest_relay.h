#pragma once

#include "forkd/rpc/call.h"
#include "pool/vm.h"

namespace forkd::daemon {

// Joins a client's call to a stream of a guest's agent. Both the client and the guest are held to their windows, so
// neither can make the daemon's memory grow. Each kind of call derives from this, and translates its own messages.
class GuestRelay : public std::enable_shared_from_this<GuestRelay> {
 public:
  // `subject` completes "the protocol of", and must outlive the relay.
  GuestRelay(CallPtr call, const std::shared_ptr<pool::Vm>& vm, std::string_view subject)
      : call_(std::move(call)), vm_(vm), subject_(subject) {}
  GuestRelay(const GuestRelay&) = delete;
  GuestRelay& operator=(const GuestRelay&) = delete;
  virtual ~GuestRelay() = default;

  // Sends the request. The guest's answers reach the client from now on, and pass_input() must follow.
  void start(proto::HostMessage request);
  // Passes on what the client sends, until the call ends.
  Task<> pass_input();
  // Does both.
  Task<> run(proto::HostMessage request);

 protected:
  enum class Verdict : uint8_t { carry_on, finish, breach };

  // Throws if the request cannot continue this call. A message without a body is not sent.
  virtual proto::HostMessage from_client(proto::Request& request) = 0;
  // For all but Error and Credit. Pass on only what is understood, and never a message that costs the guest nothing
  // to repeat. A reply without a body is not sent.
  virtual Verdict from_guest(proto::GuestMessage& message, proto::Reply& reply) = 0;

  // Each accounts for one message. The first throws, and the second returns false, if that oversteps a limit.
  void charge_input(size_t bytes);
  [[nodiscard]] bool charge_output(size_t bytes);

 private:
  void receive(proto::GuestMessage& message);
  void pay_for_output();
  void to_guest(proto::HostMessage message);

  CallPtr call_;
  std::weak_ptr<pool::Vm> vm_;
  std::string_view subject_;
  uint64_t stream_ = 0;
  size_t unpaid_input_ = 0;
  size_t unpaid_output_ = 0;
};

}  // namespace forkd::daemon
