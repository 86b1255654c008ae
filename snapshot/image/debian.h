#pragma once

#include <functional>
#include <string>
#include <string_view>

// The default image: Debian 12, made by mmdebstrap.
namespace forkd::image {

// The path of the image's tarball in $XDG_CACHE_HOME/forkd, which is made first if it is missing or if `remake` is
// set. Concurrent callers wait for one build. mmdebstrap writes its own progress to standard error.
std::string debian_tarball(bool remake, const std::function<void(std::string_view)>& progress);

// Picks Debian 12's own archives from lines of "URI CODENAME COMPONENT ORIGIN", and returns them as a sources.list.
// It is empty unless the main archive is among them.
std::string debian_sources(std::string_view index_targets);

}  // namespace forkd::image
