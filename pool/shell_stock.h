#pragma once

#include <deque>
#include <list>

#include "base/async/backoff.h"
#include "base/async/loops.h"
#include "base/async/semaphore.h"
#include "pool/vm.h"
#include "pool/zygote.h"

namespace forkd::pool {

// A shape, and its bytes, by which shapes are told apart.
struct KeyedShape {
  explicit KeyedShape(const proto::Shape& value) : shape(value), key(value.SerializeAsString()) {}
  proto::Shape shape;
  std::string key;
};

// Shells built ahead, for each of the shapes that were most recently in demand. All loops share the stock, and each
// builds with a zygote of its own.
class ShellStock {
 public:
  static constexpr size_t max_shapes = 8;

  struct Settings {
    size_t shells_per_shape = 0;
    std::string disk_folder;
    bool own_cores = false;
  };
  ShellStock(const Loops& loops, Workers& workers, Cgroups& cgroups, Settings settings);

  const proto::ZygoteReady& host() const { return host_; }
  size_t ready_count() const;
  // For the shells that are built from now on: SpawnShell's `memory_floor_bytes`.
  void set_memory_floor(uint64_t bytes) { memory_floor_bytes_ = bytes; }

  // Keeps shells of this shape from now on.
  void expect(const KeyedShape& shape);
  // The shell joins the caller's loop. Null if none is ready. Call refill() once the launch is over.
  std::shared_ptr<Vm> take(const KeyedShape& shape);
  void refill() { start_refill(loops_.here()); }
  // A shell that is not from the stock.
  Task<std::shared_ptr<Vm>> build(const proto::Shape& shape);

  // Call about once a second.
  void replace_dead_shells();
  // Ends all shells and zygotes, for good.
  void stop();

 private:
  struct Builder {
    Builder(Cgroups& cgroups, bool own_cores, size_t at_once) : zygote(cgroups, own_cores), turns(at_once) {}
    Locked<Zygote> zygote;
    Semaphore turns;
  };
  struct Shelf {
    KeyedShape shape;
    std::deque<std::shared_ptr<Vm>> shells;
    size_t building = 0;
  };
  struct Stock {
    Shelf& shelf_for(const KeyedShape& shape);
    // Null if all are full.
    std::shared_ptr<Shelf> emptiest_shelf(size_t shells_per_shape) const;

    std::list<std::shared_ptr<Shelf>> shelves;  // Most recently used first.
    size_t refills = 0;
    Backoff backoff;
  };

  void start_refill(const Executor& loop);
  Task<> refill_one();
  Task<> build_onto(std::shared_ptr<Shelf> shelf);

  const Loops& loops_;
  Workers& workers_;
  const Settings settings_;
  std::deque<Builder> builders_;  // By loop.
  proto::ZygoteReady host_;
  std::atomic<uint64_t> memory_floor_bytes_ = 0;
  mutable Locked<Stock> stock_;
};

}  // namespace forkd::pool
