#include "tools/forkctl/doctor/findings.h"

#include <algorithm>
#include <array>

#include "base/text.h"
#include "tools/forkctl/output/exit_status.h"
#include "tools/forkctl/output/record.h"
#include "tools/forkctl/output/terminal.h"

namespace forkd::forkctl {
namespace {

std::string health_text(Health health) {
  return std::array{"ok", "skipped", "warning", "failure"}.at(static_cast<size_t>(health));
}

}  // namespace

void Findings::add(Finding finding) {
  std::string health = health_text(finding.health);
  health.resize(9, ' ');
  if (format_ == Format::text) print(without_controls(cat(health, finding.name, ": ", finding.detail, "\n")));
  findings_.push_back(std::move(finding));
}

int Findings::finish() const {
  const bool healthy = std::ranges::count(findings_, Health::failure, &Finding::health) == 0;
  std::vector<Record> checks;
  for (const Finding& finding : findings_) {
    checks.push_back({{"name", finding.name},
                      {"status", health_text(finding.health)},
                      {"detail", without_controls(finding.detail)}});
  }
  if (format_ == Format::json) print(to_json(Record{{"ok", healthy}, {"checks", checks}}));
  return healthy ? 0 : exit_unhealthy;
}

}  // namespace forkd::forkctl
