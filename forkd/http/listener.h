#pragma once

#include <memory>
#include <string>
#include <vector>

#include "base/async/task.h"
#include "base/fd.h"

// clang-format off
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
// clang-format on

namespace forkd::http {

// `address` is IP:PORT, or PORT for loopback. `purpose` names it in errors.
asio::ip::tcp::endpoint parse_endpoint(const std::string& address, std::string_view purpose);
asio::ip::tcp::acceptor listen_on(const Executor& loop, const std::string& address, std::string_view purpose);

// Starts event loops that run until the process ends. Their threads are called NAME-0 and so on, and take no signals.
std::vector<Executor> start_loops(const std::string& name, size_t count);

// A TCP port whose connections are spread over event loops.
class Listener {
 public:
  // It gets a socket that does not block, and runs on the loop that keeps that connection from then on.
  using ServeClient = std::function<Task<>(Fd client)>;

  // Throws if it cannot listen.
  Listener(const std::string& address, std::string_view purpose, std::vector<Executor> loops)
      : loops_(std::move(loops)), acceptor_(listen_on(loops_.front(), address, purpose)) {}

  asio::ip::tcp::endpoint endpoint() const { return acceptor_.local_endpoint(); }
  // Returns at once. Until the process ends, each new connection goes to the loop that has the fewest.
  void start(ServeClient serve) &&;

 private:
  std::vector<Executor> loops_;
  asio::ip::tcp::acceptor acceptor_;
};

}  // namespace forkd::http
