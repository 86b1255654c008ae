#pragma once

#include <string>
#include <string_view>

namespace forkd {

std::string to_base64(std::string_view bytes);
// Takes either alphabet, with or without padding. Throws on anything else.
std::string from_base64(std::string_view text);

}  // namespace forkd
