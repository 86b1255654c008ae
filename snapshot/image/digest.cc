#include "snapshot/image/digest.h"

#include <openssl/evp.h>
#include <openssl/sha.h>

#include <array>

#include "base/error.h"

namespace forkd::image {
namespace {

void check_libcrypto(int result) {
  if (result != 1) fail(ErrorCode::internal, "libcrypto cannot compute a digest");
}

}  // namespace

bool is_digest(std::string_view text) {
  const std::string_view hex = text.substr(text.find(':') + 1);
  const bool known = (text.starts_with("sha256:") && hex.size() == size_t{2} * SHA256_DIGEST_LENGTH) ||
                     (text.starts_with("sha512:") && hex.size() == size_t{2} * SHA512_DIGEST_LENGTH);
  return known && hex.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

Hasher::Hasher(std::string_view like)
    : algorithm_(like.substr(0, like.find(':'))), context_(EVP_MD_CTX_new(), EVP_MD_CTX_free) {
  if (!context_) fail_errno(ENOMEM, "compute a digest");
  check_libcrypto(EVP_DigestInit_ex(context_.get(), algorithm_ == "sha512" ? EVP_sha512() : EVP_sha256(), nullptr));
}

void Hasher::add(std::string_view bytes) {
  check_libcrypto(EVP_DigestUpdate(context_.get(), bytes.data(), bytes.size()));
}

std::string Hasher::finish() && {
  std::array<unsigned char, EVP_MAX_MD_SIZE> hash{};
  unsigned int size = 0;
  check_libcrypto(EVP_DigestFinal_ex(context_.get(), hash.data(), &size));
  return cat(algorithm_, ":", to_hex({reinterpret_cast<const char*>(hash.data()), size}));
}

std::string digest_of(std::string_view bytes, std::string_view like) {
  Hasher hasher(like);
  hasher.add(bytes);
  return std::move(hasher).finish();
}

void require_digest(std::string_view what, std::string_view found, std::string_view expected) {
  if (found == expected) return;
  fail(ErrorCode::damaged, what, " has the digest ", found, " instead of ", expected, "; get a new copy of the image");
}

}  // namespace forkd::image
