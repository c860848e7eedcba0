// File names as people read them, whichever system wrote them.
#pragma once

#include <string>
#include <string_view>

namespace ortrain::data {

// In lower case, and with each accent as a character of its own, as macOS stores it. Knows Latin, Greek and Cyrillic
// letters and kana in UTF-8, and leaves all other bytes alone.
std::string folded_name(std::string_view name);

}  // namespace ortrain::data
