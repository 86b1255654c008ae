#pragma once

#include <deque>

#include "guest-init/files/file_worker.h"
#include "guest-init/runtime/reaper.h"
#include "guest-init/runtime/stream.h"

namespace forkd::guest {

// One file request: carries items between the host and the worker that does the job, a window at most either way.
class FileStream final : public Stream {
 public:
  // The watches that outlive their call, by name. Changes wait in the worker's socket, and behind that in the kernel.
  using NamedWatches = std::map<std::string, FileStream*>;

  struct Services {
    EventLoop& loop;
    StreamTable& streams;
    Reaper& reaper;
    Workload& workload;
    NamedWatches& watches;
  };

  FileStream(const Services& services, uint64_t number, const proto::FileRequest& request);
  ~FileStream() override;

  static void poll(const NamedWatches& watches, uint64_t number, const proto::FileRequest::PollWatch& request);

 private:
  struct Queued {
    std::string packet;
    size_t cost;
  };

  void on_message(const proto::HostMessage& message) override;
  void on_credit() override { watch_output(); }
  void on_abort() override { retire(); }
  void on_forgotten() override { retire(); }

  void flush_input();
  void read_output();
  void watch_output();
  std::optional<proto::GuestMessage> take_output();
  void register_watch();
  void pass_changes();

  Reaper& reaper_;
  NamedWatches& watches_;
  std::string watch_name_;
  bool watch_ended_ = false;
  bool input_open_;
  bool cleans_up_;
  bool reaped_ = false;
  FileWorker worker_;
  Fd input_;  // The worker's socket again, since a descriptor can have one watch only.
  std::deque<Queued> queued_;
  size_t queued_cost_ = 0;
  Watch input_watch_;
  Watch output_watch_;
};

}  // namespace forkd::guest
