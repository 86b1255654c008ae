#include "bench/load.h"

#include <thread>

#include "bench/report.h"
#include "tools/builder/builder.h"

namespace forkd::bench {

void Pace::wait() {
  due_ = std::max(due_ + interval_, std::chrono::steady_clock::now());
  std::this_thread::sleep_until(due_);
}

std::vector<proto::Reply> call_at_once(client::Client& client, const std::vector<proto::Request>& requests) {
  for (const proto::Request& request : requests) client.connection().start(request);
  std::vector<proto::Reply> replies;
  while (replies.size() < requests.size()) {
    proto::Reply reply = client.connection().receive();
    client::throw_if_error(reply);
    if (reply.exit().status() != 0) fail(ErrorCode::guest_failed, "a clone's command failed");
    if (reply.last()) replies.push_back(std::move(reply));
  }
  return replies;
}

std::vector<proto::Sandbox> create_at_once(client::Client& client, const std::string& snapshot, size_t count) {
  proto::Request request;
  request.mutable_create()->set_snapshot(snapshot);
  std::vector<proto::Sandbox> sandboxes;
  for (const auto& reply : call_at_once(client, std::vector(count, request))) sandboxes.push_back(reply.sandbox());
  return sandboxes;
}

void await_refills(client::Client& client, uint32_t shells, uint32_t parked) {
  constexpr double patience_us = 60e6;
  const Stopwatch waited;
  for (auto status = client.status(); status.shells() < shells || status.parked() < parked; status = client.status()) {
    if (waited.microseconds() > patience_us) fail(ErrorCode::timeout, "the daemon does not fill its pools");
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
}

client::Client start_with_probe(OwnDaemon& daemon) {
  daemon.start();
  client::Client client = daemon.connect();
  builder::build_probe(client, "probe");
  client.set_pool("probe", 0, 0);
  await_refills(client, 1, 0);
  return client;
}

}  // namespace forkd::bench
