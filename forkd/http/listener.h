#pragma once

#include <memory>
#include <string>

#include "base/async/task.h"
#include "base/fd.h"

// clang-format off
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
// clang-format on

namespace forkd::http {

// `address` is IP:PORT, or PORT for loopback. `purpose` names it in errors.
asio::ip::tcp::endpoint parse_endpoint(const std::string& address, std::string_view purpose);
asio::ip::tcp::acceptor listen_on(asio::io_context& loop, const std::string& address, std::string_view purpose);

// Its socket does not block.
Task<Fd> next_client(asio::ip::tcp::acceptor& acceptor);

// Runs the loop until the process ends, on a thread that takes no signals.
void run_detached(std::unique_ptr<asio::io_context> loop);

}  // namespace forkd::http
