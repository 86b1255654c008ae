#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

// Divides a guest's memory into few mappings, since each costs every fork an mmap.
namespace forkd::snapshot {

// Raise this whenever plan_regions() gives other delta regions, or leaves anonymous what it backed with the root: a
// running VM's caches were filled, and its faults registered, for the old ones.
constexpr uint32_t region_plan_version = 1;

constexpr size_t max_root_regions = 32;
constexpr size_t usual_child_regions = 64;
// For a child whose changes are so scattered that fewer regions would copy much of the root.
constexpr size_t max_child_regions = 1024;

// What a snapshot's pages hold, compared with its root's. All of a root's own pages are `inherited` or `zero`.
enum class Content : uint8_t {
  zero,       // In both.
  inherited,  // The root's page.
  cleared,    // Zero here, but not in the root.
  changed,
};

struct ContentRun {
  uint32_t count;
  Content content;
};

// The first two are numbers among an image's files.
enum class Backing : uint8_t { root = 0, delta = 1, anonymous };

struct Region {
  uint32_t first;
  uint32_t count;
  Backing backing;

  uint32_t end() const { return first + count; }
};

// `runs` cover all of memory in order, and so does the result.
std::vector<Region> plan_regions(std::span<const ContentRun> runs);

}  // namespace forkd::snapshot
