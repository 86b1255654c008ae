#include "snapshot/image/registry.h"

#include <poll.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <filesystem>

#include "base/child.h"
#include "base/error.h"
#include "base/file.h"
#include "base/temp_folder.h"
#include "snapshot/image/digest.h"

namespace forkd::image {
namespace {

// Holds back the signals that would end the process, so that destructors run first. They arrive on scope exit.
class DeferredSignals {
 public:
  DeferredSignals() {
    sigset_t fatal;
    ::sigemptyset(&fatal);
    for (const int number : {SIGINT, SIGTERM, SIGHUP}) {
      struct sigaction action{};
      if (::sigaction(number, nullptr, &action) == 0 && action.sa_handler == SIG_DFL) ::sigaddset(&fatal, number);
    }
    pending_ = Fd(check(::signalfd(-1, &fatal, SFD_CLOEXEC), "watch for signals"));
    ::pthread_sigmask(SIG_BLOCK, &fatal, &previous_);
  }
  DeferredSignals(const DeferredSignals&) = delete;
  DeferredSignals& operator=(const DeferredSignals&) = delete;
  ~DeferredSignals() { ::pthread_sigmask(SIG_SETMASK, &previous_, nullptr); }

  // Throws if a signal comes before the child ends.
  int wait(Child& child) const {
    std::array<pollfd, 2> events{{{.fd = pending_.get(), .events = POLLIN}, {.fd = child.pidfd(), .events = POLLIN}}};
    check(retry_interrupted([&] { return ::poll(events.data(), events.size(), -1); }), "wait for skopeo");
    if (events[0].revents != 0) fail(ErrorCode::cancelled, "the download was interrupted");
    return child.wait();
  }

 private:
  Fd pending_;
  sigset_t previous_{};
};

std::string captured(const Fd& file) {
  return read_file(cat("/proc/self/fd/", file.get()));
}

// skopeo's last line is: time="…" level=fatal msg="CAUSE", with the cause's own quotes escaped.
std::string skopeo_complaint(std::string log) {
  while (log.ends_with('\n') || log.ends_with(' ')) log.pop_back();
  constexpr std::string_view marker = "level=fatal msg=\"";
  if (const size_t start = log.rfind(marker); start != std::string::npos && log.ends_with('"')) {
    log.pop_back();
    log.erase(0, start + marker.size());
    std::erase(log, '\\');
  }
  return printable(log);
}

// Returns its standard output.
std::string run_skopeo(std::vector<std::string> arguments, const DeferredSignals& signals) {
  arguments.insert(arguments.begin(), {"skopeo", "--override-os=linux", "--override-arch=amd64"});
  const Fd output = make_memory_file("skopeo-output");
  const Fd log = make_memory_file("skopeo-log");
  int status = 0;
  try {
    Child skopeo(arguments, {.descriptors = {{output.get(), STDOUT_FILENO}, {log.get(), STDERR_FILENO}}});
    status = signals.wait(skopeo);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::not_found) throw;
    fail(ErrorCode::not_found, "pulling from a registry needs skopeo; run `apt-get install skopeo`");
  }
  if (status != 0) {
    fail(ErrorCode::unavailable, "skopeo failed with status ", status, ": ", skopeo_complaint(captured(log)));
  }
  return captured(output);
}

struct Reference {
  std::string repository;  // With the scheme.
  std::string tag;         // With its colon, or empty.
  std::string digest;
};

Reference parse_reference(const std::string& text) {
  const size_t at = text.find('@');
  const std::string name = text.substr(0, at);
  // A colon before the last slash belongs to the scheme or to a port.
  const size_t colon = std::min(name.find(':', name.rfind('/')), name.size());
  Reference reference{name.substr(0, colon), name.substr(colon), at == std::string::npos ? "" : text.substr(at + 1)};
  if (reference.repository.ends_with('/') || (at != std::string::npos && !is_digest(reference.digest))) {
    fail(ErrorCode::invalid_argument, "a reference looks like ", registry_scheme, "REGISTRY/NAME[:TAG][@sha256:HEX]");
  }
  return reference;
}

// Finds the wrong platform before any layer is fetched, and names it, which skopeo does not.
std::string resolve_manifest(const Reference& reference, const DeferredSignals& signals) {
  // skopeo refuses a tag beside a digest, where Docker ignores the tag.
  const std::string version = reference.digest.empty() ? reference.tag : "@" + reference.digest;
  const std::string top = run_skopeo({"inspect", "--raw", reference.repository + version}, signals);
  std::string digest = reference.digest.empty() ? digest_of(top) : reference.digest;
  require_digest("its manifest", digest_of(top, digest), digest);
  if (auto chosen = choose_from_index(top)) return std::move(*chosen);
  require_runnable(run_skopeo({"inspect", "--raw", "--config", cat(reference.repository, "@", digest)}, signals));
  return digest;
}

}  // namespace

std::string resolve_digest(const std::string& reference) {
  return resolve_manifest(parse_reference(reference), DeferredSignals());
}

ContainerImage pull_image(const std::string& reference) {
  const Reference parsed = parse_reference(reference);
  const DeferredSignals signals;
  const std::string digest = resolve_manifest(parsed, signals);

  // Of skopeo's formats only dir: keeps every manifest and layer as the registry has it, and so their digests.
  const TempFolder folder;
  run_skopeo({"copy", "--quiet", cat(parsed.repository, "@", digest), "dir:" + folder.path()}, signals);
  const FindBlob find = blobs_in_folder(folder.path());
  const auto find_flat = [&](const std::string& name) {
    const std::string hex = std::filesystem::path(name).filename();
    return find(digest.ends_with(":" + hex) ? "manifest.json" : hex);
  };
  return read_image_by_digest(find_flat, digest);
}

}  // namespace forkd::image
