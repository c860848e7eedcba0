// What was timed once, kept between runs in the user's cache folder, so that later runs make the same choices.
#pragma once

#include <string>

namespace ortrain {

// `kind` is a folder whose name ends in its format's version, and `key` is one line of text.
// Empty if nothing is stored.
std::string read_from_cache(const std::string& kind, const std::string& key);
// Where the cache cannot be written, the timing is simply done again next time.
void write_to_cache(const std::string& kind, const std::string& key, const std::string& content);

}  // namespace ortrain
