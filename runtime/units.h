// Quantities as people write them.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace ortrain {

inline constexpr int64_t kKiB = 1024;
inline constexpr int64_t kMiB = 1024 * kKiB;
inline constexpr int64_t kGiB = 1024 * kMiB;

std::string format_bytes(int64_t bytes);      // "1.5 GiB"
std::string format_duration(double seconds);  // "250 ms", "3 min 20 s", "2 h 05 min"
// "11GiB", "500 MB", "1.5g" (binary, as in containers' limits) or a plain count of bytes.
int64_t parse_bytes(std::string_view size);

// Whether `name` fits a pattern in which * stands for any text and ? for any one character.
bool matches_glob(std::string_view pattern, std::string_view name);

}  // namespace ortrain
