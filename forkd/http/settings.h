#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <vector>

namespace forkd::http {

// The configuration file's [http] table, which docs/e2b.md describes.
struct Settings {
  std::string address;
  std::string domain;
  std::vector<std::string> allow;
  bool public_ports = false;
  uint32_t connections = 2048;
  std::chrono::milliseconds idle_timeout = std::chrono::seconds(60);
  std::chrono::milliseconds stall_timeout = std::chrono::minutes(10);
};

}  // namespace forkd::http
