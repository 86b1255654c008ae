#pragma once

#include <memory>
#include <string>
#include <string_view>

struct evp_md_ctx_st;

// Digests as the OCI image specification writes them: "sha256:" or "sha512:", then lower-case hexadecimal.
namespace forkd::image {

// A digest becomes part of a path, so one from an image must pass this first.
bool is_digest(std::string_view text);

class Hasher {
 public:
  // Uses the algorithm of the digest `like`.
  explicit Hasher(std::string_view like = "sha256:");

  void add(std::string_view bytes);
  std::string finish() &&;

 private:
  std::string algorithm_;
  std::unique_ptr<evp_md_ctx_st, void (*)(evp_md_ctx_st*)> context_;
};

std::string digest_of(std::string_view bytes, std::string_view like = "sha256:");

// Throws ErrorCode::damaged, naming `what`, unless the two are equal.
void require_digest(std::string_view what, std::string_view found, std::string_view expected);

}  // namespace forkd::image
