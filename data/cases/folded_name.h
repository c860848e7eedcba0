// File names as people read them, whichever system wrote them.
#pragma once

#include <string>
#include <string_view>

namespace ortrain::data {

// Without case, and with each accent as a character of its own, as macOS stores it. A name that is not UTF-8 stays as
// it is.
std::string folded_name(std::string_view name);

}  // namespace ortrain::data
