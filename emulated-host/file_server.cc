#include "emulated-host/file_server.h"

#include <fcntl.h>
#include <fuse_lowlevel.h>
#include <linux/fuse.h>
#include <sys/uio.h>

#include <array>
#include <cstring>

#include "base/error.h"
#include "base/file.h"
#include "emulated-host/job.h"
#include "emulated-host/shared_folder.h"

namespace forkd::emulated {
namespace {

struct SessionData {
  SharedFolder folder;
  std::string reply;
};

// libfuse sends each reply through this.
ssize_t keep_reply(int /*fd*/, iovec* parts, int count, void* data) {
  std::string& reply = static_cast<SessionData*>(data)->reply;
  reply.clear();
  for (const iovec& part : std::span(parts, count)) reply.append(static_cast<const char*>(part.iov_base), part.iov_len);
  return std::ssize(reply);
}

// Calls a method of the folder, and turns what it throws into an error reply: nothing may unwind through libfuse.
template <auto Method, typename... Arguments>
void on_folder(fuse_req_t request, Arguments... arguments) {
  try {
    (static_cast<SessionData*>(::fuse_req_userdata(request))->folder.*Method)(request, arguments...);
  } catch (const SharedFolder::Refusal& refusal) {
    ::fuse_reply_err(request, refusal.number);
  } catch (const std::bad_alloc&) {
    ::fuse_reply_err(request, ENOMEM);
  }
}

void negotiate(void* /*data*/, fuse_conn_info* connection) {
  connection->want = connection->capable & (FUSE_CAP_AUTO_INVAL_DATA | FUSE_CAP_CACHE_SYMLINKS);
  // Nothing is written, but libfuse derives the size of the largest read from this.
  connection->max_write = max_fuse_message_bytes / 2;
}

const fuse_lowlevel_ops operations{.init = negotiate,
                                   .lookup = on_folder<&SharedFolder::look_up>,
                                   .forget = on_folder<&SharedFolder::forget>,
                                   .getattr = on_folder<&SharedFolder::attributes>,
                                   .readlink = on_folder<&SharedFolder::read_link>,
                                   .open = on_folder<&SharedFolder::open>,
                                   .read = on_folder<&SharedFolder::read>,
                                   .release = on_folder<&SharedFolder::release>,
                                   .opendir = on_folder<&SharedFolder::open>,
                                   .readdir = on_folder<&SharedFolder::list>,
                                   .releasedir = on_folder<&SharedFolder::release>,
                                   .statfs = on_folder<&SharedFolder::describe_file_system>};

template <typename T>
T struct_at(std::string_view bytes, size_t offset) {
  T value{};
  if (bytes.size() < offset + sizeof value) fail(ErrorCode::damaged, "a file request is cut short");
  std::memcpy(&value, &bytes[offset], sizeof value);
  return value;
}

// libfuse trusts its kernel, so it checks no length. This returns a copy of the request that it cannot read beyond.
std::string padded_request(std::string_view request) {
  if (struct_at<fuse_in_header>(request, 0).opcode == FUSE_BATCH_FORGET) {
    const size_t count = struct_at<fuse_batch_forget_in>(request, sizeof(fuse_in_header)).count;
    if (request.size() < sizeof(fuse_in_header) + sizeof(fuse_batch_forget_in) + count * sizeof(fuse_forget_one)) {
      fail(ErrorCode::damaged, "a file request is cut short");
    }
  }
  // Any other request has one small structure, and up to two strings.
  constexpr size_t padding_bytes = 256;
  return std::string(request).append(padding_bytes, '\0');
}

}  // namespace

struct FileServer::Session {
  SessionData data;
  std::unique_ptr<fuse_session, void (*)(fuse_session*)> fuse{nullptr, ::fuse_session_destroy};
};

FileServer::FileServer(const std::string& root) : session_(new Session{{SharedFolder(root)}}) {
  std::string program;
  std::array words{program.data()};
  fuse_args arguments{.argc = words.size(), .argv = words.data()};
  session_->fuse.reset(::fuse_session_new(&arguments, &operations, sizeof operations, &session_->data));
  ::fuse_opt_free_args(&arguments);
  // Requests come through answer(), but libfuse insists on a way to read and on a descriptor, which it closes.
  const fuse_custom_io io{.writev = keep_reply, .read = [](int, void*, size_t, void*) -> ssize_t { return 0; }};
  if (!session_->fuse ||
      ::fuse_session_custom_io(session_->fuse.get(), &io, open_file("/dev/null", O_RDONLY).release()) != 0) {
    fail(ErrorCode::internal, "libfuse cannot start a session");
  }
}

FileServer::~FileServer() = default;

void FileServer::serve(int stream) {
  std::vector<std::byte> buffer(max_fuse_message_bytes);
  const auto header = std::span(buffer).first(sizeof(fuse_in_header));
  while (read_fully(stream, header, "a file request") == header.size()) {
    const uint32_t length = struct_at<fuse_in_header>(text_of(header), 0).len;
    if (length < header.size() || length > buffer.size()) fail(ErrorCode::damaged, "a file request has a bad length");
    const auto request = std::span(buffer).first(length);
    if (read_fully(stream, request.subspan(header.size()), "a file request") < length - header.size()) return;
    write_all(stream, bytes_of(answer(text_of(request))), "a file reply");
  }
}

std::string FileServer::answer(std::string_view request) {
  const fuse_out_header no_reply{.len = sizeof no_reply};
  session_->data.reply.assign(reinterpret_cast<const char*>(&no_reply), sizeof no_reply);
  std::string padded = padded_request(request);
  const fuse_buf buffer{.size = request.size(), .mem = padded.data()};
  ::fuse_session_process_buf(session_->fuse.get(), &buffer);
  return std::move(session_->data.reply);
}

void serve_root_folder(int stream) {
  FileServer("/").serve(stream);
}

}  // namespace forkd::emulated
