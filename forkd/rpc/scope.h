#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "proto/api.pb.h"

// Credentials that reach one sandbox. A token is REACH.KEY_ID.SANDBOX_ID.PROOF, where the proof is an HMAC of the rest
// under the digest of an API key. Nothing is stored for it, so it outlives the daemon and goes with the key.
namespace forkd::daemon {

std::string sha256(std::string_view bytes);

struct Scope {
  enum class Reach : uint8_t { sandbox, ports, public_ports };

  // What the request claims, unchecked. Empty if it offers an API key.
  static std::optional<Scope> claimed_by(const proto::AuthenticateRequest& request);

  bool is_proven_by(const std::string& key_digest) const;
  // Throws unless the request lies within the scope.
  void require(const proto::Request& request) const;

  Reach reach = Reach::sandbox;
  std::string key_id;
  std::string sandbox;
  std::string proof;
};

proto::Tokens make_tokens(const std::string& key_id, const std::string& key_digest, const std::string& sandbox);

}  // namespace forkd::daemon
