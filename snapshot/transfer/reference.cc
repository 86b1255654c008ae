#include "snapshot/transfer/reference.h"

#include <algorithm>
#include <cctype>
#include <optional>

#include "base/error.h"
#include "snapshot/image/digest.h"
#include "snapshot/transfer/bundle.h"

namespace forkd::transfer {
namespace {

constexpr size_t max_repository_length = 255, max_tag_length = 128;

bool has_only(std::string_view text, std::string_view punctuation) {
  return !text.empty() && std::ranges::all_of(text, [&](unsigned char c) {
    return std::isalnum(c) != 0 || punctuation.find(static_cast<char>(c)) != std::string_view::npos;
  });
}

// Removes the last `separator` and what follows it, which it returns.
std::optional<std::string> cut_suffix(std::string_view& text, char separator) {
  const size_t place = text.rfind(separator);
  if (place == std::string_view::npos) return std::nullopt;
  std::string suffix(text.substr(place + 1));
  text = text.substr(0, place);
  return suffix;
}

}  // namespace

std::string Reference::text() const {
  return cat(host, "/", repository, tag.empty() ? "" : ":", tag, digest.empty() ? "" : "@", digest);
}

std::string Reference::default_name() const {
  return cat(repository.substr(repository.rfind('/') + 1), ":", tag.empty() ? "latest" : tag);
}

bool is_repository(std::string_view text) {
  if (text.size() > max_repository_length || lower_case(std::string(text)) != text) return false;
  for (;;) {
    const std::string_view part = text.substr(0, text.find('/'));
    if (!has_only(part, "._-") || std::isalnum(part.front()) == 0 || std::isalnum(part.back()) == 0) return false;
    if (part.size() == text.size()) return true;
    text.remove_prefix(part.size() + 1);
  }
}

namespace {

enum class ReferenceTo : uint8_t { snapshot, image };

Reference parse_reference_to(ReferenceTo target, std::string_view text) {
  const auto require = [text](bool holds, std::string_view fault) {
    if (holds) return;
    fail(ErrorCode::invalid_argument, "'", printable(text), "' ", fault,
         "; a reference looks like REGISTRY/NAME[:TAG][@sha256:HEX], as in registry.example.com/team/app:1.4");
  };
  std::string_view rest = text;
  if (constexpr std::string_view scheme = "docker://"; rest.starts_with(scheme)) rest.remove_prefix(scheme.size());
  require(rest.find("://") == std::string_view::npos, "is a URL");
  Reference reference{.host = lower_case(std::string(rest.substr(0, rest.find('/'))))};
  const bool names_registry =
      reference.host.size() < rest.size() && has_only(reference.host, ".-:[]") &&
      (reference.host == "localhost" || reference.host.find_first_of(".:") != std::string::npos);
  require(names_registry || target == ReferenceTo::image, "names no registry");
  if (names_registry) rest.remove_prefix(reference.host.size() + 1);
  if (target == ReferenceTo::image && (!names_registry || reference.host == "index.docker.io")) {
    reference.host = "docker.io";
  }

  const auto digest = cut_suffix(rest, '@');
  require(!digest || (target == ReferenceTo::image ? image::is_digest(*digest) : is_sha256(*digest)),
          "has no valid digest");
  const auto tag = cut_suffix(rest, ':');
  require(!tag || (has_only(*tag, "._-") && tag->size() <= max_tag_length && tag->find_first_of(".-") != 0),
          "has no valid tag");
  require(is_repository(rest),
          "needs a NAME of lower-case letters and digits, with '.', '_', '-' and '/' between them");
  reference.repository = rest;
  reference.digest = digest.value_or("");
  reference.tag = tag.value_or(digest ? "" : "latest");
  if (reference.host == "docker.io" && rest.find('/') == std::string_view::npos) {
    reference.repository.insert(0, "library/");
  }
  return reference;
}

}  // namespace

Reference parse_reference(std::string_view text) {
  return parse_reference_to(ReferenceTo::snapshot, text);
}

Reference parse_image_reference(std::string_view text) {
  return parse_reference_to(ReferenceTo::image, text);
}

}  // namespace forkd::transfer
