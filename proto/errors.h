#pragma once

#include <exception>

#include "base/error.h"
#include "proto/error.pb.h"

// Carries errors across a wire.
namespace forkd {

proto::Error to_proto(const std::exception& exception);
Error from_proto(const proto::Error& error);

}  // namespace forkd
