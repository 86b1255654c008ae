#include "forkd/http/upload_body.h"

#include <zlib.h>

#include <algorithm>
#include <map>
#include <utility>

#include "base/error.h"
#include "forkd/http/encoding.h"
#include "forkd/http/failure.h"
#include "proto/wire_limits.h"

namespace forkd::http {
namespace {

// Takes a quoted string from the front. Browsers escape three characters with %, and others use a backslash.
std::string take_quoted(std::string_view& text) {
  std::string value;
  for (text.remove_prefix(1); !text.starts_with('"');) {
    if (text.empty()) refuse(Status::bad_request, "a quoted parameter has no end");
    if (text.starts_with("%22") || text.starts_with("%0D") || text.starts_with("%0A")) {
      value += percent_decoded(text.substr(0, 3));
      text.remove_prefix(3);
      continue;
    }
    if (text.starts_with(R"(\\)") || text.starts_with(R"(\")")) text.remove_prefix(1);
    value += text.front();
    text.remove_prefix(1);
  }
  text.remove_prefix(1);
  return value;
}

// The parameters of a field such as `form-data; name="file"`, by their names in lower case.
std::map<std::string, std::string> parameters_of(std::string_view field) {
  std::map<std::string, std::string> parameters;
  for (size_t start = field.find(';'); start != std::string_view::npos; start = field.find(';')) {
    field.remove_prefix(std::min(field.size(), field.find_first_not_of(" \t", start + 1)));
    const size_t equals = field.find_first_of("=;");
    if (equals == std::string_view::npos || field[equals] == ';') continue;
    const std::string name = lower_case(std::string(field.substr(0, equals)));
    field.remove_prefix(equals + 1);
    parameters[name] =
        field.starts_with('"') ? take_quoted(field) : std::string(field.substr(0, field.find_first_of("; \t")));
  }
  return parameters;
}

}  // namespace

MultipartDecoder::MultipartDecoder(std::string_view content_type) {
  constexpr size_t max_boundary_bytes = 70;
  const std::string boundary = parameters_of(content_type)["boundary"];
  if (boundary.empty() || boundary.size() > max_boundary_bytes) {
    refuse(Status::bad_request, "a multipart body needs a boundary of 1 to ", max_boundary_bytes, " characters");
  }
  delimiter_ = "\r\n--" + boundary;
}

void MultipartDecoder::feed(std::string_view bytes) {
  if (!done()) buffer_ += bytes;
}

std::optional<MultipartDecoder::Event> MultipartDecoder::next() {
  if (done()) return {};
  if (state_ == State::after_delimiter) return take_part_head();
  const size_t found = buffer_.find(delimiter_);
  // If no delimiter was found, the last bytes could be the start of a delimiter.
  const size_t certain =
      found != std::string::npos ? found : buffer_.size() - std::min(buffer_.size(), delimiter_.size() - 1);
  std::string bytes = buffer_.substr(0, certain);
  buffer_.erase(0, certain);
  if (state_ == State::contents && !bytes.empty()) return Event{Event::Kind::contents, std::move(bytes)};
  if (found == std::string::npos) return {};
  buffer_.erase(0, delimiter_.size());
  if (std::exchange(state_, State::after_delimiter) == State::preamble) return take_part_head();
  return Event{Event::Kind::part_ends};
}

std::optional<MultipartDecoder::Event> MultipartDecoder::take_part_head() {
  constexpr size_t max_part_head_bytes = 16 * kib;
  constexpr std::string_view blank_line = "\r\n\r\n";
  if (buffer_.starts_with("--")) {
    state_ = State::epilogue;
    return {};
  }
  const size_t end = buffer_.find(blank_line);
  if (std::min(end, buffer_.size()) > max_part_head_bytes) {
    refuse(Status::bad_request, "the head of a part has at most ", format_size(max_part_head_bytes));
  }
  if (end == std::string::npos) return {};

  Event event{Event::Kind::part_begins};
  for (std::string line : split(std::string_view(buffer_).substr(0, end), '\n')) {
    if (!lower_case(line).starts_with("content-disposition:")) continue;
    if (line.ends_with('\r')) line.pop_back();
    auto parameters = parameters_of(line);
    event.bytes = parameters["name"];
    if (parameters.contains("filename")) event.file_name = parameters["filename"];
  }
  buffer_.erase(0, end + blank_line.size());
  state_ = State::contents;
  return event;
}

struct GzipDecoder::Stream : z_stream {};

GzipDecoder::GzipDecoder() : stream_(std::make_unique<Stream>()) {
  constexpr int with_gzip_header = 16;
  if (::inflateInit2(stream_.get(), MAX_WBITS + with_gzip_header) != Z_OK) fail_errno(ENOMEM, "start decompressing");
}

GzipDecoder::~GzipDecoder() {
  ::inflateEnd(stream_.get());
}

void GzipDecoder::feed(std::string bytes) {
  input_ = std::move(bytes);
  stream_->next_in = reinterpret_cast<Bytef*>(input_.data());
  stream_->avail_in = input_.size();
}

std::string GzipDecoder::next() {
  std::string output(max_data_bytes, '\0');
  stream_->next_out = reinterpret_cast<Bytef*>(output.data());
  stream_->avail_out = output.size();
  do {
    if (done_ && stream_->avail_in == 0) break;
    // Several members make one file.
    if (done_) ::inflateReset(stream_.get());
    const int result = ::inflate(stream_.get(), Z_NO_FLUSH);
    done_ = result == Z_STREAM_END;
    if (!done_ && result != Z_OK && result != Z_BUF_ERROR)
      refuse(Status::bad_request, "the body is not well-formed gzip");
  } while (stream_->avail_in > 0 && stream_->avail_out > 0);
  output.resize(output.size() - stream_->avail_out);
  return output;
}

}  // namespace forkd::http
