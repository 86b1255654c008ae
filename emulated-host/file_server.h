#pragma once

#include <memory>
#include <string>
#include <string_view>

namespace forkd::emulated {

// Shows a folder to the emulated host by answering its kernel's FUSE requests. It has no way to write.
//
// The cloud kernel has no 9p. virtiofsd needs root or a range of subordinate IDs, and mounts of its own to be
// read-only, none of which an ordinary user or a container can count on.
class FileServer {
 public:
  explicit FileServer(const std::string& root);
  ~FileServer();

  // Every request gets a reply. Where FUSE wants none, its `unique` is zero. Throws if the request is malformed.
  std::string answer(std::string_view request);
  // Answers until the stream ends.
  void serve(int stream);

 private:
  struct Session;
  std::unique_ptr<Session> session_;
};

// Shows all of this machine's files, until the stream ends.
void serve_root_folder(int stream);

}  // namespace forkd::emulated
