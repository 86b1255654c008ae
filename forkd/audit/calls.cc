#include "forkd/audit/calls.h"

#include <openssl/evp.h>
#include <openssl/sha.h>

#include <boost/json/array.hpp>
#include <climits>
#include <filesystem>
#include <set>

#include "base/random.h"
#include "proto/guest_path.h"

namespace forkd::audit {
namespace {

using Request = proto::Request;
using AuditKind = daemon::Audit::Kind;
using Write = std::function<void(Fields)>;

// A guest's entries can be much longer than any path.
std::string_view as_path(std::string_view text) {
  return text.substr(0, PATH_MAX);
}

void add_caller(Fields& fields, const Trail& trail, const std::string& by) {
  if (by != trail.sandbox().tenant.name) fields["by"] = by;
}

std::string start_of_command_line(const proto::Command& command) {
  constexpr size_t max_bytes = 256;
  std::string line;
  for (const std::string& word : command.argv()) {
    if (line.size() < max_bytes) line += cat(line.empty() ? "" : " ", std::string_view(word).substr(0, max_bytes));
  }
  return line.substr(0, max_bytes);
}

Fields describe_command(const proto::Command& command) {
  std::set<std::string_view> names;
  for (const std::string_view variable : command.env()) {
    // One without a name is refused later, and may be a bare secret.
    if (const size_t equals = variable.find('='); equals != std::string_view::npos)
      names.insert(variable.substr(0, equals));
  }
  Fields fields;
  fields["argv"] = boost::json::array(command.argv().begin(), command.argv().end());
  if (!command.user().empty()) fields["user"] = command.user();
  if (!command.preferred_user().empty()) fields["preferred_user"] = command.preferred_user();
  if (!command.workdir().empty()) fields["workdir"] = command.workdir();
  fields["env"] = boost::json::array(names.begin(), names.end());
  if (command.has_terminal()) fields["terminal"] = true;
  if (command.open_stdin()) fields["stdin"] = true;
  return fields;
}

class CommandWatcher final : public daemon::Call::Watcher {
 public:
  CommandWatcher(TrailPtr trail, CommandPtr command, bool detached)
      : trail_(std::move(trail)), command_(std::move(command)), detached_(detached) {}

  void on_reply(const proto::Reply& reply) override {
    if (reply.has_started()) trail_->note_started(command_, reply.started().pid());
    if (reply.has_exit()) trail_->close_command(command_, reply.exit());
    if (!reply.last() || command_->closed) return;
    const daemon::Sandbox& sandbox = trail_->sandbox();
    // A pause cuts off the call, and keeps the command.
    if (command_->pid != 0 && (detached_ || (sandbox.state.is(daemon::Phase::pausing) && !sandbox.vm))) {
      trail_->write("detached", {{"command", command_->id}, {"pid", command_->pid}});
    } else {
      trail_->close_command(command_, reply.error().message());
    }
  }

 private:
  TrailPtr trail_;
  CommandPtr command_;
  bool detached_;
};

// Writes one record, when the call has its outcome.
class OutcomeWatcher final : public daemon::Call::Watcher {
 public:
  OutcomeWatcher(Write write, Fields fields) : write_(std::move(write)), fields_(std::move(fields)) {}

  void on_reply(const proto::Reply& reply) override {
    if (reply.has_snapshot()) fields_["snapshot_id"] = reply.snapshot().id();
    if (reply.has_key()) fields_["key_id"] = reply.key().id();
    if (reply.has_published_port()) fields_["address"] = reply.published_port().address();
    if (reply.has_error()) fields_["error"] = reply.error().message();
    if (write_ && (reply.last() || reply.has_connected() || reply.has_started())) {
      std::exchange(write_, nullptr)(std::move(fields_));
    }
  }

 private:
  Write write_;
  Fields fields_;
};

// Writes a record for each file and link that passes. The hashes are of the bytes that the daemon relayed.
class FileWatcher final : public daemon::Call::Watcher {
 public:
  FileWatcher(TrailPtr trail, Fields common, const proto::FileRequest& request)
      : trail_(std::move(trail)),
        common_(std::move(common)),
        inward_(request.has_write() || request.has_write_tree()),
        is_tree_(request.has_read_tree() || request.has_write_tree()),
        root_name_(as_path(request.write_tree().name())) {
    common_["direction"] = inward_ ? "in" : "out";
    common_["path"] = as_path(request.path());
    if (!request.user().empty()) common_["user"] = request.user();
    if (request.has_write()) begin({});
    // The hash of a secret would confirm a guess at it.
    if (request.has_write() && std::filesystem::path(request.path()).parent_path() == guest_secrets_folder)
      hash_.reset();
  }

  void on_request(const Request& request) override {
    if (inward_) take(request.file_items());
  }

  void on_reply(const proto::Reply& reply) override {
    if (!inward_) take(reply.file_items());
    if (reply.has_error()) {
      if (!current_) current_ = common_;
      (*current_)["error"] = reply.error().message();
    }
    if (reply.last()) end();
  }

 private:
  void take(const proto::FileItems& items) {
    for (const proto::FileItem& item : items.items()) {
      if (item.has_entry()) {
        end();
        begin(item.entry());
      } else if (hash_) {
        ::EVP_DigestUpdate(hash_.get(), item.contents().data(), item.contents().size());
        bytes_ += item.contents().size();
      }
    }
  }

  void begin(const proto::FileInfo& entry) {
    if (entry.kind() == proto::FileInfo::FOLDER) return;
    Fields& fields = current_.emplace(common_);
    const bool both = !root_name_.empty() && !entry.path().empty();
    const std::string name = cat(root_name_, both ? "/" : "", as_path(entry.path()));
    if (is_tree_ && !name.empty()) fields["entry"] = name;
    if (!entry.link_target().empty()) fields["link_target"] = as_path(entry.link_target());
    if (entry.kind() != proto::FileInfo::FILE) return;
    bytes_ = 0;
    hash_.reset(::EVP_MD_CTX_new());
    if (hash_ && ::EVP_DigestInit(hash_.get(), ::EVP_sha256()) != 1) hash_.reset();
  }

  void end() {
    if (!current_) return;
    if (std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
        hash_ && ::EVP_DigestFinal(hash_.get(), digest.data(), nullptr) == 1) {
      (*current_)["bytes"] = bytes_;
      (*current_)["sha256"] = to_hex(text_of(std::as_bytes(std::span(digest))));
    }
    hash_.reset();
    // A guest chooses how large a tree it sends, and must not rotate the log away with one.
    constexpr uint64_t max_bytes_per_call = 32 * mib;
    if (inward_ || recorded_bytes_ < max_bytes_per_call) {
      recorded_bytes_ += trail_->write("file", std::move(*current_));
    } else {
      trail_->write_or_count("file", std::move(*current_));
    }
    current_.reset();
  }

  TrailPtr trail_;
  Fields common_;
  bool inward_;
  bool is_tree_;
  std::string root_name_;
  std::optional<Fields> current_;
  std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> hash_{nullptr, ::EVP_MD_CTX_free};
  uint64_t bytes_ = 0;
  uint64_t recorded_bytes_ = 0;
};

// Empty for an operation that changes nothing, or whose records are of the files that pass.
Fields describe_file_call(const proto::FileRequest& files) {
  const std::string_view path = as_path(files.path());
  if (files.has_move()) return {{"call", "move"}, {"path", path}, {"to", as_path(files.move().to())}};
  if (files.has_make_folder()) return {{"call", "make_folder"}, {"path", path}};
  if (files.has_remove()) return {{"call", "remove_file"}, {"path", path}};
  return {};
}

// Empty for a call that gets no `call` record.
Fields describe_call(const daemon::CallKind& kind) {
  if (kind.audit.kind != AuditKind::call && kind.audit.kind != AuditKind::input) return {};
  Fields fields{{"call", kind.name}};
  for (const daemon::Audit::Detail& detail : kind.audit.details) {
    std::visit([&](auto value) { fields[detail.first] = value; }, detail.second);
  }
  return fields;
}

}  // namespace

void record_command(daemon::Call& call, const TrailPtr& trail, const std::string& by, const proto::Command& command) {
  const auto open = std::make_shared<OpenCommand>(OpenCommand{random_id(), start_of_command_line(command)});
  Fields fields = describe_command(command);
  fields["command"] = open->id;
  add_caller(fields, *trail, by);
  trail->write("exec", std::move(fields));
  call.watch(std::make_unique<CommandWatcher>(trail, open, command.detach() || command.detachable()));
}

void record_sandbox_call(daemon::Call& call, const TrailPtr& trail, const std::string& by, const Request& request,
                         const daemon::CallKind& kind) {
  const proto::FileRequest& files = request.files();
  const bool moves_contents = files.has_read() || files.has_write() || files.has_read_tree() || files.has_write_tree();
  Fields fields = kind.audit.kind == AuditKind::files ? describe_file_call(files) : describe_call(kind);
  if (fields.empty() && !moves_contents) return;
  // As with `attach`, the log says who gave a command input. A record for each key would show how a password is typed.
  const std::optional<uint32_t> steered =
      kind.audit.kind == AuditKind::input ? std::optional(request.steer().pid()) : std::nullopt;
  if (steered && trail->has_steered(*steered, by)) return;
  add_caller(fields, *trail, by);
  if (moves_contents) return call.watch(std::make_unique<FileWatcher>(trail, std::move(fields), files));
  // Whoever may only visit a port must not be able to rotate the log away.
  const bool visitor = call.peer().scope && call.peer().scope->reach != daemon::Scope::Reach::sandbox;
  if (visitor) fields["visitor"] = true;
  const Write write = [trail, visitor, steered, by](Fields all) {
    if (visitor) return trail->write_or_count("call", std::move(all));
    if (steered) return trail->write_steer(*steered, by, std::move(all));
    trail->write("call", std::move(all));
  };
  call.watch(std::make_unique<OutcomeWatcher>(write, std::move(fields)));
}

void record_host_call(daemon::Call& call, Log& log, const std::string& by, const daemon::CallKind& kind) {
  Fields fields = describe_call(kind);
  if (fields.empty()) return;
  const Write write = [&log, by](const Fields& all) { log.append(by, make_record(by, "call", all)); };
  call.watch(std::make_unique<OutcomeWatcher>(write, std::move(fields)));
}

}  // namespace forkd::audit
