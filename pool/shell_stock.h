#pragma once

#include <deque>
#include <list>

#include "base/async/notifier.h"
#include "base/async/semaphore.h"
#include "base/async/workers.h"
#include "pool/foreground.h"
#include "pool/vm.h"
#include "pool/zygote.h"

namespace forkd::pool {

// A shape, and its bytes, by which shapes are told apart.
struct KeyedShape {
  explicit KeyedShape(const proto::Shape& value) : shape(value), key(value.SerializeAsString()) {}
  proto::Shape shape;
  std::string key;
};

// Shells built ahead, for each of the shapes that were most recently in demand.
class ShellStock {
 public:
  static constexpr size_t max_shapes = 8;

  ShellStock(const Executor& executor, Workers& workers, const Foreground& foreground, Cgroups& cgroups,
             size_t shells_per_shape, std::string disk_folder, bool own_cores = false);

  const proto::ZygoteReady& host() const { return zygote_.host(); }
  size_t ready_count() const;
  // For the shells that are built from now on: SpawnShell's `memory_floor_bytes`.
  void set_memory_floor(uint64_t bytes) { memory_floor_bytes_ = bytes; }

  // Keeps shells of this shape from now on.
  void expect(const KeyedShape& shape);
  // Null if none is ready. Call refill() once the launch is over.
  std::shared_ptr<Vm> take(const KeyedShape& shape);
  void refill() { wanted_.notify_all(); }
  // A shell that is not from the stock.
  Task<std::shared_ptr<Vm>> build(const proto::Shape& shape);

  // Ends all shells and the zygote, for good.
  void stop();

 private:
  struct Shelf {
    KeyedShape shape;
    std::deque<std::shared_ptr<Vm>> shells;
    size_t building = 0;
  };

  Shelf& shelf_for(const KeyedShape& shape);
  std::shared_ptr<Shelf> emptiest_shelf() const;
  Task<> keep_filled();

  Workers& workers_;
  const Foreground& foreground_;
  Cgroups& cgroups_;
  size_t shells_per_shape_;
  std::string disk_folder_;
  uint64_t memory_floor_bytes_ = 0;
  Zygote zygote_;
  Semaphore builders_;
  std::list<std::shared_ptr<Shelf>> shelves_;  // Most recently used first.
  Notifier wanted_;
};

}  // namespace forkd::pool
