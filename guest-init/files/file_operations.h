#pragma once

#include <functional>

#include "files/items.h"

namespace forkd::guest {

// Passes each item from the host to its argument, and returns after the last.
using ReceiveItems = std::function<void(const std::function<void(const proto::FileItem&)>&)>;

// Becomes the request's user and carries it out. This blocks, so it is for a child of the agent.
void perform_file_request(const proto::FileRequest& request, files::ItemSender& sender, const ReceiveItems& receive);

}  // namespace forkd::guest
