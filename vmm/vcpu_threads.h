#pragma once

#include <condition_variable>
#include <exception>
#include <functional>
#include <span>
#include <thread>
#include <vector>

#include "base/locked.h"
#include "vmm/kvm/vcpu.h"

namespace forkd::vmm {

// A thread for each of some vCPUs. They start paused.
class VcpuThreads {
 public:
  // A thread that fails calls `on_failure` and counts as paused from then on.
  VcpuThreads(std::span<Vcpu> vcpus, Bus& bus, std::function<void(std::exception_ptr)> on_failure);
  VcpuThreads(const VcpuThreads&) = delete;
  VcpuThreads& operator=(const VcpuThreads&) = delete;
  ~VcpuThreads() { finish(); }

  void resume();
  // Returns once no thread is in the guest or in a device.
  void pause();

 private:
  enum class Order : uint8_t { pause, run, exit };
  struct Shared {
    Order order = Order::pause;
    size_t busy_threads = 0;
  };

  void thread_main(Vcpu& vcpu);
  // Returns false if the thread is to end.
  bool wait_for_run_order();
  void give(Order order);
  void finish();

  Bus& bus_;
  std::function<void(std::exception_ptr)> on_failure_;
  Locked<Shared> shared_;
  std::condition_variable changed_;
  std::vector<std::thread> threads_;
};

}  // namespace forkd::vmm
