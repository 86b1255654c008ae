#include "tests/linux/tool/workloads.h"

#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <sys/timerfd.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <memory>
#include <thread>
#include <vector>

#include "base/error.h"
#include "base/file.h"
#include "base/locked.h"
#include "base/random.h"
#include "base/units.h"
#include "tests/linux/tool/pattern.h"

namespace forkd::test {
namespace {

constexpr std::chrono::milliseconds look_again_after{10};

std::string host_name() {
  utsname names{};
  check(::uname(&names), "read the host name");
  return names.nodename;
}

void print_line(const std::string& line) {
  write_all(STDOUT_FILENO, bytes_of(line + "\n"), "the console");
}

using Rounds = std::atomic<uint64_t>;
using Work = std::function<void(unsigned index, Rounds&)>;

// Runs `work` in threads that take the CPUs in turn. The answer comes once each has done a whole round since the
// question. An exception in a thread ends the process, with its message.
Answer run_in_rounds(unsigned threads, const Work& work) {
  const auto rounds = std::make_shared<std::vector<Rounds>>(threads);
  const unsigned cpus = std::thread::hardware_concurrency();
  for (unsigned index = 0; index < threads; ++index) {
    std::thread([=] {
      cpu_set_t cpu{};
      CPU_SET(index % cpus, &cpu);
      check(::sched_setaffinity(0, sizeof cpu, &cpu), "move to a CPU");
      work(index, (*rounds)[index]);
    }).detach();
  }
  return [rounds] {
    const std::vector<uint64_t> before(rounds->begin(), rounds->end());
    for (size_t index = 0; index < before.size(); ++index) {
      while ((*rounds)[index] < before[index] + 2) std::this_thread::sleep_for(look_again_after);
    }
    return "intact";
  };
}

// Sixteen registers of 32 bytes.
using VectorRegisters = std::array<uint64_t, 64>;

VectorRegisters pass_through_registers(const VectorRegisters& in) {
  uint64_t spins = 2'000'000;
  VectorRegisters out{};
  asm volatile(
      ".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15; vmovdqu 32*\\n(%1), %%ymm\\n; .endr\n"
      "1: dec %0; jnz 1b\n"
      ".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15; vmovdqu %%ymm\\n, 32*\\n(%2); .endr\n"
      : "+&r"(spins)
      : "r"(in.data()), "r"(out.data())
      : "memory", "cc", "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10",
        "xmm11", "xmm12", "xmm13", "xmm14", "xmm15");
  return out;
}

}  // namespace

Answer hold_memory(uint64_t bytes, uint64_t seed) {
  const size_t count = bytes / sizeof(uint64_t);
  const std::shared_ptr<uint64_t[]> words = std::make_unique_for_overwrite<uint64_t[]>(count);
  fill_pattern({words.get(), count}, seed);
  return [=, answers = 0]() mutable {
    if (!holds_pattern({words.get(), count}, seed)) fail(ErrorCode::damaged, "the held memory has changed");
    return cat(::getpid(), " ", ++answers);
  };
}

Answer witness_renewal() {
  struct Draw {
    std::string bytes = random_bytes(16);
    std::string host = host_name();
  };
  // This first draw leaves the kernel's generator primed, as it is under any process that has run for a while.
  const auto latest = std::make_shared<Locked<Draw>>();
  std::thread([latest, name = open_file("/proc/sys/kernel/hostname", O_RDONLY)] {
    for (;;) {
      pollfd changed{.fd = name.get(), .events = POLLPRI};
      check(retry_interrupted([&] { return ::poll(&changed, 1, -1); }), "wait for a new host name");
      const Draw draw;
      *latest->lock() = draw;
    }
  }).detach();
  return [latest] {
    while (latest->lock()->host != host_name()) std::this_thread::sleep_for(look_again_after);
    return to_hex(latest->lock()->bytes);
  };
}

Answer sleep_on_each_cpu() {
  keep_running_during_snapshots();
  return run_in_rounds(std::thread::hardware_concurrency(), [](unsigned cpu, Rounds& ticks) {
    constexpr timespec period{.tv_nsec = 50'000'000};
    constexpr uint64_t ticks_before_report = 4;
    const Fd timer(check(::timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC), "create a timer"));
    const itimerspec schedule{period, period};
    check(::timerfd_settime(timer.get(), 0, &schedule, nullptr), "set a timer");
    std::string host = host_name();
    for (uint64_t report_at = UINT64_MAX;; ++ticks) {
      std::array<std::byte, sizeof(uint64_t)> expirations{};
      read_fully(timer.get(), expirations, "a timer");
      if (const std::string now = host_name(); std::exchange(host, now) != now) report_at = ticks + ticks_before_report;
      if (ticks == report_at) print_line(cat(host, ": cpu ", cpu, " woke"));
    }
  });
}

Answer hold_vector_registers() {
  keep_running_during_snapshots();
  return run_in_rounds(std::thread::hardware_concurrency(), [](unsigned cpu, Rounds& rounds) {
    for (VectorRegisters values{};; ++rounds) {
      fill_pattern(values, cpu, rounds * values.size());
      if (pass_through_registers(values) != values) fail(ErrorCode::damaged, "the vector registers have changed");
    }
  });
}

Answer flood_console() {
  keep_running_during_snapshots();
  return run_in_rounds(1, [](unsigned, Rounds& lines) {
    for (;; ++lines) print_line(cat(host_name(), " ", lines.load()));
  });
}

Answer write_and_verify() {
  keep_running_during_snapshots();
  // Several, so that a snapshot finds several requests under way.
  constexpr unsigned writers = 4;
  return run_in_rounds(writers, [](unsigned writer, Rounds& laps) {
    constexpr uint64_t blocks = 4;
    const Fd file = open_file(cat("/tmp/verified.", writer), O_RDWR | O_CREAT | O_DIRECT);
    alignas(page_bytes) std::array<uint64_t, 16 * kib / sizeof(uint64_t)> words{};
    const auto bytes = std::as_writable_bytes(std::span(words));
    for (;; ++laps) {
      for (uint64_t block = 0; block < blocks; ++block) {
        const uint64_t place = (writer * blocks + block) * words.size();
        if (laps > 0) {
          read_at(file.get(), bytes, block * bytes.size(), "a block");
          if (!holds_pattern(words, laps - 1, place)) fail(ErrorCode::damaged, "a block is not as it was written");
        }
        fill_pattern(words, laps, place);
        write_at(file.get(), bytes, block * bytes.size(), "a block");
      }
    }
  });
}

}  // namespace forkd::test
