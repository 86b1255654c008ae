#include "snapshot/transfer/registry.h"

#include <algorithm>

#include "snapshot/image/digest.h"
#include "snapshot/transfer/blob_locations.h"
#include "snapshot/transfer/bundle.h"

namespace forkd::transfer {
namespace {

constexpr size_t max_link_attempts = 3;

// A small blob is sent as fast as it is linked.
bool is_worth_linking(const Descriptor& blob) {
  return blob.media_type.find("-layer.") != std::string::npos || blob.bytes >= mib;
}

}  // namespace

std::string Registry::fetch_manifest() {
  HttpResponse response =
      session_.send({.url = "manifests/" + reference().version(),
                     .headers = {cat("Accept: ", manifest_type, ", ", index_type,
                                     ", application/vnd.docker.distribution.manifest.v2+json"
                                     ", application/vnd.docker.distribution.manifest.list.v2+json")}});
  if (response.status != http_ok) session_.fail_response(response, "pull " + reference().text());
  const std::string expected =
      reference().digest.empty() ? response.header("docker-content-digest") : reference().digest;
  if (image::is_digest(expected))
    require_unchanged("the manifest", image::digest_of(response.body, expected), expected);
  return std::move(response.body);
}

void Registry::fetch_rest(const Descriptor& blob, const Sink& sink, uint64_t& received) {
  const auto fail_size = [&] {
    fail(ErrorCode::damaged, "the ", label_of(blob), " has changed: the registry's copy does not have ", blob.bytes,
         " bytes; push it again");
  };
  HttpRequest request{.url = "blobs/" + blob.digest};
  if (received != 0) request.headers.push_back(cat("Range: bytes=", received, "-"));
  uint64_t repeated = received;
  request.receive = [&](int status, std::string_view bytes) {
    // A registry may ignore the range.
    const size_t skipped = status == http_partial_content ? 0 : std::min<uint64_t>(repeated, bytes.size());
    repeated -= skipped;
    bytes.remove_prefix(skipped);
    if (bytes.size() > blob.bytes - received) fail_size();
    received += bytes.size();
    sink(bytes);
  };
  const HttpResponse response = session_.send(request);
  if (response.status != http_ok && response.status != http_partial_content) {
    session_.fail_response(response, cat("fetch the ", label_of(blob), " of ", reference().text()));
  }
  if (received != blob.bytes) fail_size();
}

void Registry::fetch(const Descriptor& blob, const Sink& sink) {
  for (uint64_t received = 0; received < blob.bytes;) {
    const uint64_t before = received;
    try {
      fetch_rest(blob, sink, received);
    } catch (const HttpFailure& failure) {
      if (failure.kind() != HttpFailure::Kind::cut_off || received == before) throw;
    }
  }
}

void Registry::note_present(const Descriptor& blob) const {
  if (is_worth_linking(blob)) note_blob_location(reference(), blob.digest);
}

bool Registry::link_from(const std::string& repository, const Descriptor& blob) {
  const std::string url = with_parameter(with_parameter("blobs/uploads/", "mount", blob.digest), "from", repository);
  try {
    // A registry that declines begins an upload instead, which expires by itself.
    return session_.send({.method = "POST", .url = url}).status == http_created;
  } catch (const Error& error) {
    // A token service may refuse outright if the other repository is no longer the user's to read.
    if (error.code() != ErrorCode::permission_denied) throw;
    return false;
  }
}

bool Registry::has_or_links(const Descriptor& blob) {
  const HttpResponse response = session_.send({.method = "HEAD", .url = "blobs/" + blob.digest});
  if (response.status == http_ok) return true;
  // Some registries refuse to speak of a repository that the first upload will create.
  if (response.status != http_not_found && response.status != http_unauthorized && response.status != http_forbidden) {
    session_.fail_response(response, "push " + reference().text());
  }
  std::vector<std::string> others = other_blob_locations(reference(), blob.digest);
  others.resize(std::min(others.size(), max_link_attempts));
  return std::ranges::any_of(others, [&](const std::string& other) { return link_from(other, blob); });
}

void Registry::upload(const Descriptor& blob, const BlobReader& read) {
  const HttpResponse begun = session_.send({.method = "POST", .url = "blobs/uploads/"});
  if (begun.status != http_accepted || begun.header("location").empty()) {
    session_.fail_response(begun, "push " + reference().text());
  }
  const HttpResponse ended =
      session_.send({.method = "PUT",
                     .url = with_parameter(resolve_url(begun.url, begun.header("location")), "digest", blob.digest),
                     .headers = {"Content-Type: application/octet-stream"},
                     .body_bytes = blob.bytes,
                     .body = read});
  if (ended.status != http_created) {
    session_.fail_response(ended, cat("push the ", label_of(blob), " to ", reference().text()));
  }
}

void Registry::put_manifest(const std::string& manifest) {
  HttpRequest request{.method = "PUT", .url = "manifests/" + reference().version()};
  request.set_body(manifest_type, manifest);
  const HttpResponse response = session_.send(request);
  if (response.status != http_created) session_.fail_response(response, "push " + reference().text());
}

}  // namespace forkd::transfer
