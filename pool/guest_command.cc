#include "pool/guest_command.h"

#include "base/async/notifier.h"
#include "proto/errors.h"

namespace forkd::pool {
namespace {

// A command's own timeout is kept by the guest, which may not be trusted to.
constexpr std::chrono::seconds own_command_limit{60};

struct Outcome {
  std::optional<proto::GuestMessage> last;
  std::string output;
  Notifier ended;
};

Task<std::shared_ptr<Outcome>> run_to_end(Vm& vm, proto::Command command, std::string what,
                                          std::chrono::seconds limit) {
  command.set_detach(false);
  command.set_open_stdin(false);
  proto::HostMessage request;
  *request.mutable_exec() = std::move(command);

  const auto outcome = std::make_shared<Outcome>();
  vm.agent().open(std::move(request), [outcome, &agent = vm.agent()](proto::GuestMessage& message) {
    constexpr size_t quoted_bytes = 512;
    outcome->output += message.data().bytes();
    outcome->output.erase(0, outcome->output.size() - std::min(outcome->output.size(), quoted_bytes));
    if (message.last()) {
      outcome->last = std::move(message);
      outcome->ended.notify_all();
    } else if (message.has_data()) {
      proto::HostMessage credit;
      credit.mutable_credit()->set_bytes(message.data().bytes().size());
      agent.send(message.stream(), std::move(credit));
    }
  });
  if (!outcome->last) co_await outcome->ended.wait(Clock::now() + limit);
  if (!outcome->last) fail(ErrorCode::timeout, what, " ran for more than ", limit.count(), " seconds");
  co_return outcome;
}

}  // namespace

proto::Command default_command(const proto::SnapshotDescription& description) {
  proto::Command command;
  *command.mutable_env() = description.defaults().env();
  command.set_user(description.defaults().user());
  command.set_workdir(description.defaults().workdir());
  return command;
}

Task<> run_guest_command(Vm& vm, proto::Command command, std::string what, std::chrono::seconds limit) {
  const auto outcome = co_await run_to_end(vm, std::move(command), what, limit);
  if (outcome->last->has_error()) {
    const Error error = from_proto(outcome->last->error());
    fail(error.code(), what, " failed: ", printable(error.what()));
  }
  const proto::Exit& exit = outcome->last->exit();
  if (exit.timed_out()) fail(ErrorCode::timeout, what, " ran into its timeout: ", printable(outcome->output));
  if (exit.status() != 0) {
    fail(ErrorCode::guest_failed, what, " ended with status ", exit.status(), ": ", printable(outcome->output));
  }
}

Task<> run_after_fork(Vm& vm, const proto::SnapshotDescription& description) {
  proto::Command command = default_command(description);
  command.MergeFrom(description.after_fork());
  std::string what = "the snapshot's after-fork command";
  co_await run_guest_command(vm, std::move(command), std::move(what), own_command_limit);
}

Task<> run_empty_command(Vm& vm, const proto::SnapshotDescription& description) {
  proto::Command command = default_command(description);
  command.add_argv("true");
  std::string what = "`true`";
  co_await run_to_end(vm, std::move(command), std::move(what), own_command_limit);
}

}  // namespace forkd::pool
