#pragma once

#include <string>
#include <vector>

#include "tools/forkctl/output/report.h"

// What `doctor` says, with or without --self-test.
namespace forkd::forkctl {

// A warning costs speed, scale or one feature. A failure means that sandboxes cannot be relied on.
enum class Health : uint8_t { ok, skipped, warning, failure };

struct Finding {
  std::string name;
  Health health;
  std::string detail;
};

// Prints text a line at a time, and JSON at the end.
class Findings {
 public:
  explicit Findings(Format format) : format_(format) {}

  void add(Finding finding);
  // Returns the status to exit with.
  int finish() const;

 private:
  Format format_;
  std::vector<Finding> findings_;
};

}  // namespace forkd::forkctl
