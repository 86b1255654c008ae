#pragma once

#include "client/connection.h"

namespace forkd::client {

// Merges a call's replies, which joins the parts of a list. Throws if the call has failed.
inline proto::Reply receive_whole(Connection& connection, uint64_t id) {
  proto::Reply whole = connection.receive(id);
  while (!whole.last()) whole.MergeFrom(connection.receive(id));
  throw_if_error(whole);
  return whole;
}

}  // namespace forkd::client
