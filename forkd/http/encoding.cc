#include "forkd/http/encoding.h"

#include <algorithm>
#include <boost/url/pct_string_view.hpp>
#include <boost/url/url.hpp>

namespace forkd::http {
namespace {

namespace urls = boost::urls;

// Boost.URL refuses a % that starts no escape, but clients send one unescaped in the names of files.
std::string with_stray_percents_escaped(std::string_view text) {
  constexpr size_t escape_bytes = 3;
  std::string escaped;
  for (size_t index = 0; index < text.size(); ++index) {
    escaped += text[index];
    if (text[index] == '%' && !urls::make_pct_string_view(text.substr(index, escape_bytes))) escaped += "25";
  }
  return escaped;
}

}  // namespace

std::string percent_decoded(std::string_view text) {
  const std::string escaped = with_stray_percents_escaped(text);
  return urls::pct_string_view(escaped).decode();
}

std::map<std::string, std::string> parse_query(std::string_view query) {
  urls::encoding_opts as_form;
  as_form.space_as_plus = true;
  // Unlike Boost.URL's parser, this takes characters that should have been escaped.
  urls::url url;
  url.set_encoded_query(with_stray_percents_escaped(query));
  std::map<std::string, std::string> values;
  for (const urls::param_pct_view parameter : url.encoded_params()) {
    if (parameter.key.empty() && !parameter.has_value) continue;
    const std::string value = parameter.value.decode(as_form);
    const auto [place, is_new] = values.emplace(parameter.key.decode(as_form), value);
    if (!is_new) place->second += "," + value;
  }
  return values;
}

std::vector<std::string> split(std::string_view text, char separator) {
  std::vector<std::string> parts;
  while (!text.empty()) {
    const std::string_view part = text.substr(0, text.find(separator));
    text.remove_prefix(std::min(text.size(), part.size() + 1));
    const size_t first = part.find_first_not_of(" \t");
    if (first != std::string_view::npos)
      parts.emplace_back(part.substr(first, part.find_last_not_of(" \t") + 1 - first));
  }
  return parts;
}

}  // namespace forkd::http
