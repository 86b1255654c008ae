#include "emulated-host/init/supervisor.h"

#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <ctime>

#include "base/error.h"
#include "base/unix_socket.h"
#include "emulated-host/init/disk_room.h"
#include "emulated-host/init/system_setup.h"

namespace forkd::emulated {
namespace {

using namespace std::chrono_literals;

constexpr auto time_check_interval = 10s;
constexpr auto room_check_interval = 1s;
constexpr auto zygote_patience = 3s;
constexpr auto listener_check_interval = 25ms;
constexpr auto slow_reader_patience = 2s;

// As in a shell.
constexpr int cannot_run_status = 126;
constexpr int not_found_status = 127;

}  // namespace

Supervisor::Supervisor(Job job, Fd link)
    : job_(std::move(job)),
      relay_(std::move(link), {.connect = [] { return connect_unix(inner_socket_path); },
                               .on_notice = [this](Notice notice, uint64_t value) { hear(notice, value); },
                               .abandon_after = slow_reader_patience,
                               .inner = true}) {}

void Supervisor::run() {
  // The outside sends input from the start, so its channel must exist before the first step.
  Pipe input = make_pipe();
  if (!job_.is_daemon) relay_.attach_sink(STDIN_FILENO, std::move(input.write_end));
  input.write_end.reset();

  // The first step asks for the time, which the emulated RTC gave only to the second.
  do {
    step();
  } while (time_asked_ && relay_.link_open());

  if (job_.is_daemon) {
    mount_state_disk();
    set_nonblocking(uplink_.emplace(uplink_socket_path).fd());
    // Now the first step asks for the room on the disk.
    do {
      step();
    } while (room_asked_ && relay_.link_open());
  }

  Pipe output = make_pipe();
  Pipe errors = make_pipe();
  relay_.attach_source(STDOUT_FILENO, std::move(output.read_end));
  relay_.attach_source(STDERR_FILENO, std::move(errors.read_end));
  streams_ = {std::move(input.read_end), std::move(output.write_end), std::move(errors.write_end)};
  relay_.notify(Notice::started);
  start_job();
  if (job_.is_daemon) follow_daemon();
  streams_ = {};
  while (!status_ && relay_.link_open()) step();

  end_all_processes();
  uplink_.reset();
  if (job_.is_daemon) unmount_state_disk();
  relay_.finish(slow_reader_patience);
  if (status_) relay_.notify(Notice::exited, static_cast<uint64_t>(*status_));
  while (relay_.link_open()) relay_.step();
}

void Supervisor::start_job() {
  status_.reset();
  // The program is searched for in our own PATH, so the job's environment becomes ours.
  ::clearenv();
  for (auto& variable : job_.environment) ::putenv(variable.data());
  try {
    check(::chdir(job_.working_folder.c_str()), "enter ", job_.working_folder);
    process_.emplace(job_.arguments, Child::Options{.descriptors = {{streams_[0].get(), STDIN_FILENO},
                                                                    {streams_[1].get(), STDOUT_FILENO},
                                                                    {streams_[2].get(), STDERR_FILENO}},
                                                    .own_process_group = true});
    awaiting_listener_ = job_.is_daemon;
  } catch (const Error& error) {
    const std::string message = cat("emulated-host: ", std::string_view(error.what()).substr(0, page_bytes), "\n");
    if (relay_.link_open()) write_all(streams_[2].get(), bytes_of(message), "an error message");
    status_ = error.code() == ErrorCode::not_found ? not_found_status : cannot_run_status;
  }
}

void Supervisor::follow_daemon() {
  for (;; start_job()) {
    for (bool told = false; !status_; step()) {
      // A daemon handles the signal by the time that it listens, and would take a second one to mean "at once".
      if (told || awaiting_listener_ || (!stop_wanted_ && relay_.link_open())) continue;
      // Nothing says any more how much room there is. A write that finds none waits.
      if (!relay_.link_open()) limit_state_disk(0, 0);
      process_->signal(SIGTERM);
      told = true;
    }
    awaiting_listener_ = false;
    if (*status_ == EXIT_SUCCESS || !leaves_processes()) return;
    stop_wanted_ = false;
    relay_.notify(Notice::restarting);
  }
}

// Those that are left once the zygote has had time to end its shells are sandboxes.
bool Supervisor::leaves_processes() {
  const auto deadline = Relay::Clock::now() + zygote_patience;
  for (siginfo_t unused{}; !forced_ && ::waitid(P_ALL, 0, &unused, WEXITED | WNOHANG | WNOWAIT) == 0; step(deadline)) {
    if (Relay::Clock::now() >= deadline) return true;
  }
  return false;
}

void Supervisor::step(std::optional<Relay::Clock::time_point> deadline) {
  const auto now = Relay::Clock::now();
  const auto wake_by = [&](Relay::Clock::time_point time) { deadline = std::min(time, deadline.value_or(time)); };
  if (!time_asked_ && now >= next_time_check_) {
    time_asked_ = now;
    relay_.notify(Notice::time_wanted);
  }
  if (uplink_ && !room_asked_ && now >= next_room_check_) {
    room_asked_ = unbacked_bytes();
    relay_.notify(Notice::room_wanted);
  }
  if (!time_asked_) wake_by(next_time_check_);
  if (uplink_ && !room_asked_) wake_by(next_room_check_);
  if (awaiting_listener_) wake_by(now + listener_check_interval);

  std::array watched{pollfd{child_signals_.fd(), POLLIN}, pollfd{uplink_ ? uplink_->fd() : -1, POLLIN}};
  relay_.step(watched, deadline);
  if (watched[0].revents != 0) reap();
  if (watched[1].revents != 0) {
    while (Fd socket{::accept4(uplink_->fd(), nullptr, nullptr, SOCK_CLOEXEC)}) relay_.open(std::move(socket));
  }
  if (awaiting_listener_) look_for_listener();
}

void Supervisor::hear(Notice notice, uint64_t value) {
  if (notice == Notice::time && time_asked_) correct_clock(value);
  if (notice == Notice::room && room_asked_ && uplink_) {
    limit_state_disk(*std::exchange(room_asked_, std::nullopt), value);
    next_room_check_ = Relay::Clock::now() + room_check_interval;
  }
  if (notice == Notice::stop) stop_wanted_ = true;
  if (notice == Notice::signal) {
    forced_ = true;
    // A command gets it as from a terminal.
    if (process_ && !status_) ::kill(-process_->pid(), static_cast<int>(value));
  }
}

void Supervisor::correct_clock(uint64_t outer_time_ns) {
  const auto now = Relay::Clock::now();
  const std::chrono::nanoseconds round_trip = now - *time_asked_;
  time_asked_.reset();
  next_time_check_ = now + time_check_interval;

  // The answer is at most one round trip old. A clock that agrees with that much is left alone, so that a slow answer
  // cannot set it back.
  const std::chrono::nanoseconds ours(unix_time_ns());
  const std::chrono::nanoseconds earliest(outer_time_ns);
  const auto corrected = std::clamp(ours, earliest, earliest + round_trip);
  if (std::chrono::abs(corrected - ours) < 10ms) return;
  const timespec time{.tv_sec = corrected / 1s, .tv_nsec = (corrected % 1s).count()};
  check(::clock_settime(CLOCK_REALTIME, &time), "set the clock");
}

void Supervisor::look_for_listener() {
  if (::access(inner_socket_path, F_OK) != 0) return;
  try {
    connect_unix(inner_socket_path);
  } catch (const Error& error) {
    // The name exists a moment before the daemon listens.
    if (error.code() == ErrorCode::unavailable) return;
    throw;
  }
  awaiting_listener_ = false;
  relay_.notify(Notice::listening);
}

void Supervisor::reap() {
  child_signals_.take();
  for (;;) {
    // Only a look, because the job's status belongs to its Child.
    siginfo_t ended{};
    if (::waitid(P_ALL, 0, &ended, WEXITED | WNOHANG | WNOWAIT) != 0 || ended.si_pid == 0) return;
    if (process_ && !status_ && ended.si_pid == process_->pid()) {
      status_ = process_->wait();
    } else {
      ::waitpid(ended.si_pid, nullptr, 0);
    }
  }
}

void Supervisor::end_all_processes() {
  // What the job left behind would hold its output and its disk open.
  ::kill(-1, SIGKILL);
  while (retry_interrupted([] { return ::wait(nullptr); }) > 0) {
  }
}

}  // namespace forkd::emulated
