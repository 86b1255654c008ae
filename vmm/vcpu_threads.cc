#include "vmm/vcpu_threads.h"

#include "vmm/kick.h"

namespace forkd::vmm {

VcpuThreads::VcpuThreads(std::span<Vcpu> vcpus, Bus& bus, std::function<void(std::exception_ptr)> on_failure)
    : bus_(bus), on_failure_(std::move(on_failure)) {
  shared_.lock()->busy_threads = vcpus.size();
  try {
    for (Vcpu& vcpu : vcpus) threads_.emplace_back([this, &vcpu] { thread_main(vcpu); });
  } catch (...) {
    finish();
    throw;
  }
  pause();
}

void VcpuThreads::thread_main(Vcpu& vcpu) {
  try {
    vcpu.prepare_to_run();
    while (wait_for_run_order()) {
      vcpu.run(bus_);
      consume_kick();
    }
  } catch (...) {
    on_failure_(std::current_exception());
    --shared_.lock()->busy_threads;
    changed_.notify_all();
  }
}

bool VcpuThreads::wait_for_run_order() {
  auto shared = shared_.lock();
  if (shared->order == Order::pause) {
    --shared->busy_threads;
    changed_.notify_all();
    changed_.wait(shared.native(), [&] { return shared->order != Order::pause; });
    ++shared->busy_threads;
  }
  return shared->order == Order::run;
}

void VcpuThreads::give(Order order) {
  const Order earlier = std::exchange(shared_.lock()->order, order);
  changed_.notify_all();
  if (earlier != Order::run) return;
  for (auto& thread : threads_) ::pthread_kill(thread.native_handle(), kick_signal);
}

void VcpuThreads::resume() {
  give(Order::run);
}

void VcpuThreads::pause() {
  give(Order::pause);
  auto shared = shared_.lock();
  changed_.wait(shared.native(), [&] { return shared->busy_threads == 0; });
}

void VcpuThreads::finish() {
  give(Order::exit);
  for (auto& thread : threads_) thread.join();
}

}  // namespace forkd::vmm
