// Firecracker without its jailer, restoring a full snapshot whose memory file it maps privately.
#include <unistd.h>

#include <filesystem>
#include <iomanip>
#include <sstream>
#include <thread>

#include "base/net/http_client.h"
#include "base/temp_folder.h"
#include "base/units.h"
#include "base/unix_socket.h"
#include "bench/compare/peer_process.h"
#include "bench/report.h"
#include "pool/kernel_arguments.h"

namespace forkd::bench {
namespace {

std::string json_string(std::string_view text) {
  std::ostringstream out;
  out << std::quoted(text);
  return out.str();
}

// One Firecracker, and a connection to its API.
class FirecrackerProcess {
 public:
  FirecrackerProcess(const std::string& program, const std::string& socket)
      : socket_path_(socket),
        process_({program, "--api-sock", socket, "--level", "Error"}),
        api_({.unix_socket = socket, .direct = true, .time_limit = api_patience}) {
    await_socket();
  }
  FirecrackerProcess(const FirecrackerProcess&) = delete;
  FirecrackerProcess& operator=(const FirecrackerProcess&) = delete;
  ~FirecrackerProcess() { ::unlink(socket_path_.c_str()); }

  PeerProcess& process() { return process_; }

  void ask(const std::string& method, std::string_view path, std::string body = "") {
    HttpRequest request{.method = method, .url = cat("http://localhost", path)};
    if (!body.empty()) request.set_body("application/json", std::move(body));
    // libcurl would ask for leave to send the body, and that round trip would count against Firecracker.
    request.headers.emplace_back("Expect:");
    try {
      const HttpResponse response = api_.send(request);
      if (response.status / 100 == 2) return;
      process_.give_up(cat(method, " ", path, " gave ", response.status, ": ", printable(response.body)));
    } catch (const HttpFailure& failure) {
      process_.give_up(failure.what());
    }
  }

 private:
  static constexpr std::chrono::minutes api_patience{5};

  // Firecracker gives no sign when it listens.
  void await_socket() {
    constexpr double patience_us = 30e6;
    for (const Stopwatch waited;; std::this_thread::sleep_for(std::chrono::microseconds(50))) {
      try {
        connect_unix(socket_path_);
        return;
      } catch (const Error& error) {
        if (error.code() != ErrorCode::unavailable) throw;
        if (waited.microseconds() > patience_us) process_.give_up("it does not listen");
      }
    }
  }

  std::string socket_path_;
  PeerProcess process_;
  HttpClient api_;
};

class FirecrackerClone final : public Clone {
 public:
  FirecrackerClone(const std::string& program, const TempFolder& folder, HeadStart head_start)
      : program_(program), folder_(folder), head_start_(head_start) {
    if (head_start == HeadStart::none) return;
    spawn();
    // This opens the connection that the timed request uses.
    vmm_->ask("GET", "/");
    if (head_start == HeadStart::restore) load("false");
  }

  void start(const Argv& first_command) override {
    if (head_start_ == HeadStart::none) spawn();
    // It waits in the pipe, which saves a round trip.
    vmm_->process().send(first_command);
    head_start_ == HeadStart::restore ? vmm_->ask("PATCH", "/vm", R"({"state":"Resumed"})") : load("true");
    vmm_->process().await_answer();
  }
  void run(const Argv& argv) override { vmm_->process().run(argv); }
  pid_t pid() const override { return vmm_->process().pid(); }

 private:
  void spawn() { vmm_ = std::make_unique<FirecrackerProcess>(program_, folder_ / "api"); }
  void load(std::string_view resume) {
    vmm_->ask("PUT", "/snapshot/load",
              cat(R"({"snapshot_path":)", json_string(folder_ / "state"),
                  R"(,"mem_backend":{"backend_type":"File","backend_path":)", json_string(folder_ / "memory"),
                  R"(},"resume_vm":)", resume, "}"));
  }

  const std::string& program_;
  const TempFolder& folder_;
  HeadStart head_start_;
  std::unique_ptr<FirecrackerProcess> vmm_;
};

class Firecracker final : public Contender {
 public:
  Firecracker(const GuestFiles& guest, std::string program) : program_(std::move(program)) {
    FirecrackerProcess first(program_, folder_ / "api");
    first.ask("PUT", "/machine-config", cat(R"({"vcpu_count":1,"mem_size_mib":)", guest.memory_bytes / mib, "}"));
    std::string source = cat(R"({"kernel_image_path":)", json_string(guest.kernel), R"(,"boot_args":)",
                             json_string(pool::base_kernel_arguments));
    if (guest.is_linux()) {
      source += cat(R"(,"initrd_path":)", json_string(guest.peer_initramfs));
      std::filesystem::copy_file(guest.disk, folder_ / "disk");
      first.ask("PUT", "/drives/root",
                cat(R"({"drive_id":"root","is_root_device":false,"is_read_only":false,)", R"("path_on_host":)",
                    json_string(folder_ / "disk"), "}"));
    }
    first.ask("PUT", "/boot-source", source + "}");
    first.ask("PUT", "/actions", R"({"action_type":"InstanceStart"})");
    first.process().boot(guest);
    first.ask("PATCH", "/vm", R"({"state":"Paused"})");
    first.ask("PUT", "/snapshot/create",
              cat(R"({"snapshot_path":)", json_string(folder_ / "state"), R"(,"mem_file_path":)",
                  json_string(folder_ / "memory"), "}"));
  }

  std::string version() const override { return version_of(program_); }
  std::unique_ptr<Clone> prepare(HeadStart head_start) override {
    return std::make_unique<FirecrackerClone>(program_, folder_, head_start);
  }

 private:
  std::string program_;
  TempFolder folder_;
};

}  // namespace

std::unique_ptr<Contender> make_firecracker(const GuestFiles& guest, const std::string& program) {
  return std::make_unique<Firecracker>(guest, program);
}

}  // namespace forkd::bench
