#include "forkd/daemon.h"

#include <spdlog/spdlog.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <filesystem>

#include "base/unix_socket.h"
#include "forkd/api.h"
#include "forkd/connection.h"

// clang-format off
#include <boost/asio/io_context.hpp>
#include <boost/asio/signal_set.hpp>
// clang-format on

namespace forkd::daemon {
namespace {

void raise_descriptor_limit() {
  rlimit limit{};
  check(::getrlimit(RLIMIT_NOFILE, &limit), "read the limit on open files");
  limit.rlim_cur = limit.rlim_max;
  check(::setrlimit(RLIMIT_NOFILE, &limit), "raise the limit on open files");
}

void make_folder(const std::filesystem::path& path) {
  std::error_code error;
  std::filesystem::create_directories(path, error);
  if (error) fail_errno(error.value(), cat("create ", path.native()));
}

}  // namespace

void serve_until_stopped(const Settings& settings) {
  raise_descriptor_limit();
  make_folder(std::filesystem::absolute(settings.socket_path).parent_path());
  // Snapshots hold whatever their guests had in memory.
  ::umask(S_IRWXG | S_IRWXO);
  make_folder(settings.state_dir);

  asio::io_context loop(1);
  asio::signal_set stop_signals(loop, SIGTERM, SIGINT);
  std::optional<UnixListener> listener(settings.socket_path);
  Host host(loop.get_executor(), settings);
  Api api(loop.get_executor(), host);
  spawn(loop.get_executor(), accept_connections(duplicate(listener->fd()), api));
  stop_signals.async_wait([&](const boost::system::error_code&, int) { loop.stop(); });

  for (const auto& feature : host.features()) {
    if (!feature.available()) spdlog::warn("no {}: {}", feature.name(), feature.detail());
  }
  spdlog::info("forkd {} is ready{}", FORKD_VERSION,
               settings.emulated ? ", on the emulated host" : cat(" on ", settings.socket_path));
  int status = EXIT_SUCCESS;
  try {
    loop.run();
  } catch (const std::exception& error) {
    spdlog::error("{}", error.what());
    status = EXIT_FAILURE;
  }

  spdlog::info("stopping: running sandboxes end, and paused ones are kept");
  listener.reset();
  // Stored state is whole at every instant, and the zygote ends all VMs when its socket closes. Unwinding would only
  // wait for workers, and run the destructors of suspended tasks in no useful order.
  std::_Exit(status);
}

}  // namespace forkd::daemon
