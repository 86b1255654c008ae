#pragma once

#include <string>
#include <vector>

#include "snapshot/transfer/reference.h"

// A registry keeps blobs by repository, but can link one from another if it is told which. The user's cache folder
// therefore notes where layers have been seen. It holds only hints, so neither call fails.
namespace forkd::transfer {

void note_blob_location(const Reference& reference, const std::string& digest);
// Other repositories of the same registry, the latest first.
std::vector<std::string> other_blob_locations(const Reference& reference, const std::string& digest);

}  // namespace forkd::transfer
