#include "forkd/fleet/tls.h"

#include <netinet/tcp.h>
#include <openssl/x509v3.h>
#include <poll.h>

#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/redirect_error.hpp>
#include <boost/asio/ssl.hpp>
#include <boost/asio/ssl/impl/src.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/use_awaitable.hpp>
#include <boost/asio/write.hpp>

#include "base/error.h"
#include "base/file.h"
#include "forkd/http/listener.h"

namespace forkd::fleet {
namespace {

using boost::system::error_code;

auto noting(error_code& error) {
  return asio::redirect_error(asio::use_awaitable, error);
}

void tune_socket(int socket) {
  const int on = 1, idle_seconds = silence_limit.count(), probes = 3;
  ::fcntl(socket, F_SETFD, FD_CLOEXEC);
  ::setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  // Sandboxes can be tied to a connection, so one whose other machine has vanished must not linger.
  ::setsockopt(socket, SOL_SOCKET, SO_KEEPALIVE, &on, sizeof on);
  ::setsockopt(socket, IPPROTO_TCP, TCP_KEEPIDLE, &idle_seconds, sizeof idle_seconds);
  ::setsockopt(socket, IPPROTO_TCP, TCP_KEEPINTVL, &idle_seconds, sizeof idle_seconds);
  ::setsockopt(socket, IPPROTO_TCP, TCP_KEEPCNT, &probes, sizeof probes);
}

}  // namespace

struct TlsIdentity::Context {
  asio::ssl::context ssl{asio::ssl::context::tlsv13};
};

TlsIdentity::TlsIdentity(Role role, const Settings& settings) : context_(std::make_unique<Context>()) {
  asio::ssl::context& ssl = context_->ssl;
  const auto load = [](const char* setting, const std::string& path, const auto& use) {
    if (path.empty()) fail(ErrorCode::invalid_argument, "a fleet needs fleet.", setting, "; see docs/fleet.md");
    const std::string pem = read_file(path);
    try {
      use(asio::buffer(pem));
    } catch (const boost::system::system_error& error) {
      fail(ErrorCode::invalid_argument, "cannot use ", path, " as fleet.", setting, ": ", error.code().message());
    }
  };
  load("authority", settings.authority, [&](asio::const_buffer pem) { ssl.add_certificate_authority(pem); });
  load("certificate", settings.certificate, [&](asio::const_buffer pem) { ssl.use_certificate_chain(pem); });
  load("key", settings.key, [&](asio::const_buffer pem) { ssl.use_private_key(pem, asio::ssl::context::pem); });
  ssl.set_verify_mode(asio::ssl::verify_peer | asio::ssl::verify_fail_if_no_peer_cert);

  X509_VERIFY_PARAM* demands = SSL_CTX_get0_param(ssl.native_handle());
  X509_VERIFY_PARAM_set_hostflags(demands, X509_CHECK_FLAG_NO_WILDCARDS | X509_CHECK_FLAG_NEVER_CHECK_SUBJECT);
  if (X509_VERIFY_PARAM_set1_host(demands, role == Role::node ? "gateway.forkd" : "node.forkd", 0) != 1) {
    fail(ErrorCode::internal, "cannot set up TLS");
  }
  // The peer has the authority already, and each certificate that it parses adds to the handshake.
  SSL_CTX_set_mode(ssl.native_handle(), SSL_MODE_NO_AUTO_CHAIN);
  SSL_CTX_set_num_tickets(ssl.native_handle(), 0);
}

TlsIdentity::~TlsIdentity() = default;

struct TlsStream::State {
  State(const Executor& executor, asio::ssl::context& context) : stream(executor, context), timer(executor) {}

  void throw_if_failed(const error_code& error) {
    if (!error && !was_cut) return;
    const long verdict = SSL_get_verify_result(stream.native_handle());
    if (verdict != X509_V_OK) {
      fail(ErrorCode::unavailable, "its certificate was refused: ", X509_verify_cert_error_string(verdict));
    }
    if (timed_out) fail(ErrorCode::unavailable, "it stopped answering");
    const bool closed = was_cut || error == asio::error::eof || error == asio::ssl::error::stream_truncated;
    fail(ErrorCode::unavailable, closed ? "the connection closed" : error.message());
  }

  void cut() {
    error_code ignored;
    was_cut = true;
    stream.next_layer().close(ignored);  // NOLINT(bugprone-unused-return-value,cert-err33-c): `ignored` has it
  }

  asio::ssl::stream<asio::ip::tcp::socket> stream;
  asio::steady_timer timer;
  bool was_cut = false;
  bool timed_out = false;
};

TlsStream::TlsStream(const Executor& executor, const TlsIdentity& identity)
    : state_(std::make_shared<State>(executor, identity.context_->ssl)) {}

TlsStream::~TlsStream() = default;

void TlsStream::shrink_buffer() {
  if (!decoder_.holds_partial_frame()) std::exchange(decoder_, {});
}

bool TlsStream::is_closed() {
  pollfd socket{.fd = state_->stream.next_layer().native_handle(), .events = POLLRDHUP};
  return state_->was_cut || ::poll(&socket, 1, 0) > 0;
}

void TlsStream::cut() {
  state_->cut();
}

void TlsStream::cut_at(Clock::time_point deadline) {
  state_->timer.expires_at(deadline);
  state_->timer.async_wait([weak = std::weak_ptr(state_)](const error_code&) {
    const auto state = weak.lock();
    if (!state || state->timer.expiry() > Clock::now()) return;
    state->timed_out = true;
    state->cut();
  });
}

Task<> TlsStream::connect(std::string address) {
  const asio::ip::tcp::endpoint endpoint = http::parse_endpoint(address, "node's");
  error_code error;
  state_->throw_if_failed(error);
  cut_at(Clock::now() + silence_limit);
  co_await state_->stream.next_layer().async_connect(endpoint, noting(error));
  state_->throw_if_failed(error);
  co_await handshake(false);
}

Task<> TlsStream::accept(Fd socket) {
  // Asio needs the family only for addresses, which nothing asks for.
  state_->stream.next_layer().assign(asio::ip::tcp::v6(), socket.release());
  cut_at(Clock::now() + silence_limit);
  co_await handshake(true);
}

Task<> TlsStream::handshake(bool as_server) {
  using Base = asio::ssl::stream_base;
  tune_socket(state_->stream.next_layer().native_handle());
  error_code error;
  co_await state_->stream.async_handshake(as_server ? Base::server : Base::client, noting(error));
  state_->throw_if_failed(error);
  cut_at(Clock::time_point::max());
}

Task<std::string_view> TlsStream::read_frame() {
  for (;;) {
    if (const auto frame = decoder_.next()) co_return *frame;
    const std::span<char> space = decoder_.space();
    const asio::mutable_buffer buffer(space.data(), space.size());
    error_code error;
    const size_t count = co_await state_->stream.async_read_some(buffer, noting(error));
    state_->throw_if_failed(error);
    decoder_.commit(count);
  }
}

Task<> TlsStream::write(std::string_view bytes) {
  const asio::const_buffer buffer(bytes.data(), bytes.size());
  error_code error;
  co_await asio::async_write(state_->stream, buffer, noting(error));
  state_->throw_if_failed(error);
}

Task<> TlsStream::write_frame(std::string payload) {
  std::string frame;
  append_frame(frame, payload);
  co_await write(frame);
}

}  // namespace forkd::fleet
