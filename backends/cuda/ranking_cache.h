// The order in which timing has put a problem's engines, kept between runs in the user's cache folder.
#pragma once

#include <string>
#include <vector>

namespace ortrain::cuda {

// A permutation of 0 to count - 1, or nothing if none is stored under the key, which is one line of text.
std::vector<int> cached_ranking(const std::string& key, size_t count);
// Where the cache cannot be written, the engines are simply timed again next time.
void cache_ranking(const std::string& key, const std::vector<int>& order);

}  // namespace ortrain::cuda
