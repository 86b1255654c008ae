#include "bench/compare/peer_process.h"

#include <poll.h>
#include <unistd.h>

#include <array>
#include <thread>

#include "base/error.h"
#include "base/units.h"
#include "bench/serial/protocol.h"
#include "tools/builder/startup.h"

namespace forkd::bench {
namespace {

// A build on the emulated host is silent for minutes.
constexpr int silence_limit_ms = 20 * 60 * 1000;

Child::Options peer_descriptors(const Pipe& input, const Pipe& output, int control) {
  Child::Options options{.descriptors = {{input.read_end.get(), STDIN_FILENO},
                                         {output.write_end.get(), STDOUT_FILENO},
                                         {output.write_end.get(), STDERR_FILENO}}};
  if (control >= 0) options.descriptors.push_back({control, 3});
  return options;
}

std::string read_available(int fd) {
  std::array<char, page_bytes> buffer{};
  const ssize_t count = retry_interrupted([&] { return ::read(fd, buffer.data(), buffer.size()); });
  return {buffer.data(), static_cast<size_t>(std::max<ssize_t>(count, 0))};
}

}  // namespace

PeerProcess::PeerProcess(const Argv& arguments, int control)
    : name_(arguments.front()), child_(arguments, peer_descriptors(input_, output_, control)) {
  output_.write_end.reset();
}

void PeerProcess::boot(const GuestFiles& guest) {
  await_answer("the guest's boot");
  if (guest.is_linux()) {
    run(builder::default_warm_up());
    run({"sync"});
  }
  // The guest has yet to go to sleep after its answer.
  std::this_thread::sleep_for(std::chrono::milliseconds(200));
}

void PeerProcess::send(const Argv& argv) {
  std::string request;
  for (const std::string& argument : argv) request += argument + '\0';
  // Linux has the UART interrupt at every eighth byte, and QEMU holds a remainder back for milliseconds.
  constexpr size_t fifo_trigger = 8;
  if (!argv.empty()) request.insert(0, fifo_trigger - 1 - request.size() % fifo_trigger, serial::padding);
  write_all(input_.write_end.get(), bytes_of(request + serial::end_of_request), "the guest's serial port");
}

void PeerProcess::await_answer(std::string_view wanted) {
  for (;;) {
    const std::string text = read_some(output_.read_end.get(), wanted);
    if (text.find(serial::succeeded) != std::string::npos) return;
    printed_ += text;
    if (text.find(serial::failed) != std::string::npos) give_up("a command in the guest failed");
  }
}

std::string PeerProcess::read_some(int fd, std::string_view wanted) {
  pollfd readable{.fd = fd, .events = POLLIN};
  if (check(::poll(&readable, 1, silence_limit_ms), "wait for ", name_) == 0) give_up(cat(wanted, " did not come"));
  std::string text = read_available(fd);
  if (text.empty()) give_up(cat("it ended before ", wanted));
  return text;
}

void PeerProcess::give_up(std::string_view reason) {
  constexpr size_t quoted_bytes = 2 * kib;
  set_nonblocking(output_.read_end.get());
  for (std::string more; !(more = read_available(output_.read_end.get())).empty();) printed_ += more;
  fail(ErrorCode::guest_failed, name_, ": ", reason, ". Its output ends with: ",
       printable(printed_.substr(printed_.size() - std::min(printed_.size(), quoted_bytes))));
}

std::string version_of(const std::string& program) {
  Pipe output = make_pipe();
  const Child child({program, "--version"}, {.descriptors = {{output.write_end.get(), STDOUT_FILENO}}});
  output.write_end.reset();
  std::string text(page_bytes, '\0');
  text.resize(read_fully(output.read_end.get(), std::as_writable_bytes(std::span(text)), "its version"));
  text.resize(std::min(text.find('\n'), text.size()));
  std::erase_if(text, [](char c) { return c < ' ' || c > '~' || c == '"' || c == '\\'; });
  return text;
}

}  // namespace forkd::bench
