#pragma once

#include "forkd/e2b/control_request.h"

// GET /sandboxes and GET /snapshots. They hold only a small part of a list at a time, however long it is.
namespace forkd::e2b {

Task<> list_sandboxes(const ControlRequest& control);
Task<> list_snapshots(const ControlRequest& control);

}  // namespace forkd::e2b
