#include "bench/plan/crowd.h"

#include <poll.h>

#include <algorithm>

namespace forkd::bench::plan {
namespace {

using State = Visit::State;

std::string failure_of(const proto::Reply& last, const std::string& output) {
  if (last.has_error()) return printable(last.error().message());
  if (last.exit().timed_out()) return "the command took longer than --command-timeout";
  if (last.exit().status() == 0) return "";
  const std::string said = printable(output.substr(0, output.find_last_not_of('\n') + 1));
  return cat("the command ended with status ", last.exit().status(), said.empty() ? "" : ": ", said);
}

}  // namespace

Crowd::Crowd(const Site& site, const Request& request, double open_calls, std::optional<uint32_t> limit)
    : request_(request),
      options_(site.sandbox_options()),
      command_(client::make_command(request.command)),
      limit_(limit) {
  // The daemon allows 4096, and a sandbox that is removed amid a command has two.
  constexpr double calls_per_line = 2000;
  command_.set_timeout_ms(std::chrono::ceil<std::chrono::milliseconds>(request.command_timeout).count());
  while (static_cast<double>(lines_.size()) * calls_per_line <= open_calls) lines_.push_back({site.connect()});
}

void Crowd::arrive(size_t snapshot, Clock::time_point scheduled, bool stays) {
  Visit& visit = visits_.emplace_back(Visit{.snapshot = snapshot, .scheduled = scheduled, .stays = stays});
  visit.lag_ms = ms_since(scheduled);
  if (limit_ && held_ >= *limit_) {
    visit.refusal = "sandboxes";
    visit.state = State::gone;
    return;
  }
  ++held_;
  ++starting_;
  proto::Request create;
  create.mutable_create()->set_snapshot(request_.mix[snapshot].snapshot);
  *create.mutable_create()->mutable_options() = options_;
  send(visits_.size() - 1, std::move(create), true);
}

void Crowd::give_life(size_t visit, Clock::time_point next_command, Clock::time_point end) {
  if (request_.idle) timers_.push({next_command, visit, false});
  timers_.push({end, visit, true});
}

void Crowd::send(size_t visit, proto::Request request, bool wants_reply) {
  Line& line = lines_[visit % lines_.size()];
  client::Connection& connection = line.client.connection();
  request.set_id(connection.next_id());
  if (wants_reply) line.calls[request.id()] = visit;
  connection.queue(request);
  connection.write_available();
}

void Crowd::run_command(size_t visit, State state) {
  visits_[visit].state = state;
  visits_[visit].output.clear();
  proto::Request exec;
  exec.mutable_exec()->set_sandbox(visits_[visit].sandbox);
  *exec.mutable_exec()->mutable_command() = command_;
  send(visit, std::move(exec), true);
}

void Crowd::fire(const Timer& timer) {
  Visit& visit = visits_[timer.visit];
  if (visit.state == State::gone) return;
  if (timer.ends_life) return leave(timer.visit);
  visit.command_due = timer.due;
  run_command(timer.visit, State::later_command);
}

void Crowd::work(Clock::time_point until) {
  throw_if_interrupted();
  while (!timers_.empty() && timers_.top().due <= Clock::now()) {
    const Timer timer = timers_.top();
    timers_.pop();
    fire(timer);
  }
  if (!timers_.empty()) until = std::min(until, timers_.top().due);
  std::vector<pollfd> sockets;
  for (Line& line : lines_) {
    const client::Connection& connection = line.client.connection();
    sockets.push_back({connection.fd(), static_cast<short>(connection.has_queued() ? POLLIN | POLLOUT : POLLIN)});
  }
  const int64_t wait_ns = std::max<int64_t>(std::chrono::nanoseconds(until - Clock::now()).count(), 0);
  const timespec wait{wait_ns / std::nano::den, wait_ns % std::nano::den};
  if (::ppoll(sockets.data(), sockets.size(), &wait, nullptr) < 0 && errno != EINTR) {
    fail_errno(errno, "wait for the daemon");
  }

  for (size_t index = 0; index < lines_.size(); ++index) {
    if (sockets[index].revents == 0) continue;
    Line& line = lines_[index];
    client::Connection& connection = line.client.connection();
    connection.write_available();
    connection.read_available();
    while (const auto reply = connection.take()) {
      const auto call = line.calls.find(reply->id());
      if (call == line.calls.end()) continue;
      const size_t visit = call->second;
      if (reply->last()) line.calls.erase(call);
      take_reply(visit, *reply);
    }
  }
}

void Crowd::take_reply(size_t index, const proto::Reply& reply) {
  constexpr size_t kept_output_bytes = 200;
  Visit& visit = visits_[index];
  // The end of its life has cut a command short.
  if (visit.state == State::gone) return;
  if (reply.has_data()) {
    visit.output += reply.data().bytes();
    visit.output.erase(0, visit.output.size() - std::min(visit.output.size(), kept_output_bytes));
  }
  if (!reply.last()) return;

  visit.failure = failure_of(reply, visit.output);
  if (!visit.failure.empty()) {
    if (visit.state == State::creating) visit.refusal = printable(reply.error().resource());
    if (visit.state == State::later_command) losses_.emplace_back(Clock::now(), index);
    return leave(index);
  }
  if (visit.state != State::creating) return end_command(index);
  visit.ready_ms = ms_since(visit.scheduled);
  visit.sandbox = reply.sandbox().id();
  visit.claimed = reply.sandbox().tier() == proto::Sandbox::CLAIM;
  run_command(index, State::first_command);
}

void Crowd::end_command(size_t index) {
  Visit& visit = visits_[index];
  const bool first = std::exchange(visit.state, State::idle) == State::first_command;
  const auto next_command = after(Clock::now(), request_.idle.value_or(Seconds::zero()));
  if (!first) {
    later_commands_.push_back({visit.command_due, ms_since(visit.command_due)});
    timers_.push({next_command, index, false});
    return;
  }
  --starting_;
  visit.done_ms = ms_since(visit.scheduled);
  if (!visit.stays) give_life(index, next_command, after(visit.scheduled, request_.lifetime));
}

void Crowd::leave(size_t index) {
  Visit& visit = visits_[index];
  const State state = std::exchange(visit.state, State::gone);
  if (state == State::creating || state == State::first_command) --starting_;
  --held_;
  if (visit.sandbox.empty()) return;
  proto::Request remove;
  remove.mutable_remove()->set_id(visit.sandbox);
  send(index, std::move(remove), false);
}

}  // namespace forkd::bench::plan
