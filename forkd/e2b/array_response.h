#pragma once

#include "forkd/e2b/context.h"

namespace forkd::e2b {

// A response that is a JSON array. A short one is sent whole, with its length, and a long one in pieces.
class ArrayResponse {
 public:
  ArrayResponse(Exchange& exchange, Status status) : exchange_(exchange), status_(status) {}

  // This has an effect only before the first piece is sent.
  void add_field(std::string name, std::string value) { fields_.emplace_back(std::move(name), std::move(value)); }
  void add(std::string_view json_element);
  // Whether it holds enough for a piece, which flush() then sends at the client's pace.
  bool full() const;
  Task<> flush();
  Task<> finish();

 private:
  Exchange& exchange_;
  Status status_;
  Fields fields_;
  std::string unsent_ = "[";
  bool empty_ = true;
};

}  // namespace forkd::e2b
