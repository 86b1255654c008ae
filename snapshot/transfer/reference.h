#pragma once

#include <string>
#include <string_view>

namespace forkd::transfer {

// [docker://]REGISTRY/REPOSITORY[:TAG][@sha256:HEX]
struct Reference {
  std::string host;  // With its port, if it has one.
  std::string repository;
  std::string tag;  // "latest" if neither it nor a digest is given.
  std::string digest;

  std::string text() const;
  // The digest if there is one, or else the tag.
  const std::string& version() const { return digest.empty() ? tag : digest; }
  // For the local snapshot: the repository's last part, and the tag.
  std::string default_name() const;
};

// The registry must be named: a slip of the hand should not send a guest's memory to a public one.
Reference parse_reference(std::string_view text);

// For a container image, as Docker reads it: without a registry it is in docker.io, and its digest may be a SHA-512.
Reference parse_image_reference(std::string_view text);

bool is_repository(std::string_view text);

}  // namespace forkd::transfer
