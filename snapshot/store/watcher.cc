#include "snapshot/store/watcher.h"

#include <algorithm>

#include "proto/wire_limits.h"

namespace forkd::snapshot {
namespace {

// A fault costs as much as mapping some hundreds of filled pages, but each mapped page must also be torn down.
constexpr uint32_t fault_around_pages = 32;
constexpr uint32_t sequential_fault_around_pages = 512;
// Zero pages show up in pagemap as the guest's own, and a commit has to look at each.
constexpr uint32_t zero_around_pages = 16;

// One turn of mapping ahead, after which faults get theirs.
constexpr int calls_per_turn = 32;
constexpr uint32_t pages_per_turn = 1024;

}  // namespace

void FailureHandler::run(const Error& error) noexcept {
  const std::scoped_lock lock(mutex_);
  if (const auto callback = std::exchange(callback_, nullptr)) callback(error);
}

void FailureHandler::withdraw() {
  const std::scoped_lock lock(mutex_);
  callback_ = nullptr;
}

Placement place(const MemoryImage& image, uint32_t page) {
  const std::vector<Region>& regions = image.snapshot()->regions();
  const Region& region = *std::ranges::upper_bound(regions, page, {}, &Region::end);
  if (region.backing == Backing::anonymous) return {nullptr, region.end()};
  return {&image.caches()[static_cast<size_t>(region.backing)], region.end()};
}

WorkingSetCursor::WorkingSetCursor(const Snapshot& snapshot)
    : set_(snapshot.description().working_set()), guest_pages_(snapshot.index(Space::memory).pages) {
  advance(0);
}

void WorkingSetCursor::advance(uint32_t pages) {
  page_ += pages;
  while (page_ == end_) {
    const proto::PageRun* run = nullptr;
    int index = next_run_;
    for (const auto* runs : {&set_.fork_reads(), &set_.fork_writes(), &set_.warm_up_pages()}) {
      if (index >= 0 && index < runs->size()) run = &runs->Get(index);
      index -= runs->size();
    }
    if (run == nullptr) return;
    ++next_run_;
    page_ = std::min(run->first(), guest_pages_);
    end_ = page_ + std::min(run->count(), guest_pages_ - page_);
  }
}

Watcher::Watcher(std::shared_ptr<const MemoryImage> image, Fd userfaultfd, std::shared_ptr<FailureHandler> handler,
                 const PageServerOptions& options)
    : image_(std::move(image)),
      userfault_(std::move(userfaultfd), image_->snapshot()->index(Space::memory).pages),
      handler_(std::move(handler)),
      read_ahead_pages_(std::min(options.read_ahead_bytes, max_memory_bytes) / page_bytes),
      maps_working_set_(options.prefetch != Prefetch::on_demand),
      working_set_(*image_->snapshot()) {}

size_t Watcher::serve_faults(Filler& filler) {
  const std::vector<uint32_t> pages = userfault_.read_faults();
  // A VM that registered after the image was complete. Its faults are still answered, in case this fails.
  if (!pages.empty() && image_->complete()) let_go();
  for (const uint32_t page : pages) serve(page, filler);
  return pages.size();
}

void Watcher::serve(uint32_t page, Filler& filler) {
  const auto [placed, region_end] = place(*image_, page);
  if (placed == nullptr) fail(ErrorCode::guest_failed, "the VMM registered memory that no file backs");
  const std::shared_ptr<Cache>& cache = *placed;

  const bool sequential = page >= answered_up_to_ && page - answered_up_to_ < max_chunk_pages;
  const uint32_t end = std::min(region_end, page + (sequential ? sequential_fault_around_pages : fault_around_pages));
  const auto [count, chunk] = cache->stretch_at(page, end);
  if (!chunk) {
    answer(Userfault::Source::zeros, page, std::min(count, zero_around_pages));
  } else if (cache->state(*chunk) == Cache::State::filled) {
    answer(Userfault::Source::cache, page, cache->filled_pages_at(page, end));
  } else if (std::ranges::count(waiting_, page, &Fault::page) == 0) {
    waiting_.push_back({page, end, cache.get(), *chunk});
    filler.demand(cache, *chunk);
  }

  if (sequential) {
    const uint32_t from = std::max(page + count, answered_up_to_);
    std::vector<uint32_t> chunks;
    if (read_ahead_pages_ != 0) cache->list_absent_chunks(from, std::min(region_end, from + read_ahead_pages_), chunks);
    filler.request(cache, std::move(chunks), Filler::Priority::read_ahead);
  }
}

void Watcher::answer(Userfault::Source source, uint32_t page, uint32_t count) {
  Userfault::Mapped mapped = userfault_.map(source, page, count);
  // The VMM may have split the mapping.
  if (mapped.obstacle == Userfault::Obstacle::unregistered && count > 1) mapped = userfault_.map(source, page, 1);
  if (mapped.pages == 0) userfault_.wake(page, 1);
  answered_up_to_ = page + mapped.pages;
}

void Watcher::notice(const Filler::Outcome& outcome) {
  const auto concerns = [&](const Fault& fault) {
    return fault.cache == outcome.cache.get() && fault.chunk == outcome.chunk;
  };
  for (const Fault& fault : waiting_) {
    if (!concerns(fault)) continue;
    if (outcome.error) throw Error(*outcome.error);
    answer(Userfault::Source::cache, fault.page, fault.cache->filled_pages_at(fault.page, fault.end));
  }
  std::erase_if(waiting_, concerns);
}

Watcher::Progress Watcher::map_working_set() {
  uint32_t pages_left = pages_per_turn;
  for (int calls = 0; calls < calls_per_turn && pages_left != 0; ++calls) {
    if (!maps_working_set_ || working_set_.done()) return Progress::done;
    const uint32_t page = working_set_.page();
    const auto [placed, region_end] = place(*image_, page);
    const uint32_t end = std::min({region_end, working_set_.end(), page + pages_left});
    if (placed == nullptr) {
      working_set_.advance(end - page);
      continue;
    }
    const Cache::Stretch stretch = (*placed)->stretch_at(page, end);
    const uint32_t count = stretch.chunk ? (*placed)->filled_pages_at(page, end) : stretch.count;
    if (count == 0) return Progress::stalled;

    const auto mapped =
        userfault_.map(stretch.chunk ? Userfault::Source::cache : Userfault::Source::zeros, page, count);
    if (mapped.obstacle == Userfault::Obstacle::exited) maps_working_set_ = false;
    // Mapping ahead is only a favour: what is passed over here is served when the guest faults on it.
    if (mapped.obstacle == Userfault::Obstacle::none) {
      working_set_.advance(mapped.pages);
    } else {
      working_set_.advance(mapped.obstacle == Userfault::Obstacle::present ? 1 : count);
    }
    pages_left -= mapped.pages;
  }
  return Progress::more;
}

void Watcher::let_go() {
  maps_working_set_ = false;
  userfault_.unregister();
}

}  // namespace forkd::snapshot
