#pragma once

#include <initializer_list>
#include <string>

#include "proto/api.pb.h"

namespace forkd::daemon {

// The sandbox that the request names, if it is one of `calls`. Otherwise null. Each caller lists its own, so that a
// new call gets no rights, route or record by accident.
const std::string* sandbox_named_by(const proto::Request& request,
                                    std::initializer_list<proto::Request::BodyCase> calls);

}  // namespace forkd::daemon
