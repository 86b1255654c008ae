#pragma once

#include <deque>
#include <list>

#include "pool/parking.h"
#include "pool/pool_sizer.h"

namespace forkd::pool {

// The VMs that one pool keeps parked for one sharing group. All are forks of one snapshot, on one cache.
class ParkedStock {
 public:
  // A VM on its way into the stock.
  struct Refill {
    explicit Refill(Executor its_loop) : loop(std::move(its_loop)) {}
    const Executor loop;
    std::weak_ptr<Vm> vm;  // Only `loop` may use it.
    std::atomic<bool> cancelled = false;
  };
  using RefillPtr = std::shared_ptr<Refill>;

  explicit ParkedStock(std::string its_group) : group(std::move(its_group)) {}

  size_t size() const { return parked_.size(); }
  size_t launching() const { return refills_.size(); }
  uint64_t private_bytes() const { return private_bytes_; }
  // Null if the stock is empty.
  const snapshot::MemoryImage* image() const;

  RefillPtr begin_refill(const Executor& loop) { return refills_.emplace_back(std::make_shared<Refill>(loop)); }
  void end_refill(const RefillPtr& refill) { refills_.remove(refill); }
  void add(ParkedVm parked);
  // The stock must not be empty.
  Launched take_newest();
  void drop_oldest();
  // Looks at the next few, since each takes a system call. Returns whether any had died.
  bool drop_dead();
  // Ends all VMs, also those that are launching.
  void clear();

  std::string group;
  Clock::time_point last_request;
  PoolSizer sizer;

 private:
  std::deque<ParkedVm> parked_;
  uint64_t private_bytes_ = 0;
  size_t next_checked_ = 0;
  std::list<RefillPtr> refills_;
};

}  // namespace forkd::pool
