#include "pool/start_trace.h"

#include <map>

namespace forkd::pool {

Task<> describe_start(std::shared_ptr<Vm> vm, Clock::time_point request, proto::Sandbox& sandbox) {
  proto::VmmRequest question;
  question.mutable_read_start_times();
  const proto::VmmEvent answer = co_await vm->ask(std::move(question));
  const auto& reported = answer.start_times().monotonic_ns();

  const auto& own = vm->start_times().all();
  const Clock::time_point end = own.at(static_cast<size_t>(StartStep::enrolled));
  std::multimap<Clock::time_point, StartStepInfo> by_time;
  for (int step = 0; const StartStepInfo& info : start_steps) {
    Clock::time_point time = own.at(step);
    if (info.in_vmm && step < reported.size()) time = Clock::time_point(std::chrono::nanoseconds(reported[step]));
    if (time >= request && time <= end) by_time.emplace(time, info);
    ++step;
  }
  for (const auto& [time, info] : by_time) {
    proto::Sandbox::Step& step = *sandbox.add_steps();
    step.set_name(std::string(info.name));
    step.set_in_vmm(info.in_vmm);
    step.set_at_ns(std::chrono::nanoseconds(time - request).count());
  }
}

}  // namespace forkd::pool
