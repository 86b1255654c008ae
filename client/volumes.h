#pragma once

#include <functional>
#include <string>
#include <vector>

#include "client/connection.h"

// Volumes. proto/volume.proto describes the calls.
namespace forkd::client {

proto::Volume create_volume(Connection& connection, const std::string& name, uint64_t size_bytes);
std::vector<proto::Volume> list_volumes(Connection& connection);
void remove_volume(Connection& connection, const std::string& name, uint64_t wait_ms = 0);

// Offsets rise, and what is left out is zero.
using TakeVolumeData = std::function<void(uint64_t offset, std::string_view bytes)>;

// Calls `begin` once it has a reader's lease, and then `take`.
void export_volume(Connection& connection, const std::string& name, uint64_t wait_ms,
                   const std::function<void(const proto::Volume&)>& begin, const TakeVolumeData& take);
// `upload` passes the data to the function that it is given. If it throws, there is no volume.
proto::Volume import_volume(Connection& connection, const std::string& name, uint64_t size_bytes,
                            const std::function<void(const TakeVolumeData&)>& upload);

}  // namespace forkd::client
