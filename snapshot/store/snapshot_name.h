#pragma once

#include <optional>
#include <string>
#include <string_view>

// How snapshots are named. NAME and TAG have up to 64 letters, digits, '.', '_' and '-', and start with a letter or
// digit. An ID is 16 lower-case hexadecimal digits, which no NAME is.
namespace forkd::snapshot {

bool is_snapshot_id(std::string_view text);
bool is_name_part(std::string_view text);

// NAME:TAG, with "latest" for a missing tag. Anything else, an ID included, is ErrorCode::invalid_argument.
std::string canonical_name(std::string_view name);
std::optional<std::string> try_canonical_name(std::string_view name);

}  // namespace forkd::snapshot
