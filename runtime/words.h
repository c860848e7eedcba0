// Small text helpers for file names and option values.
#pragma once

#include <charconv>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace ortrain {

std::string lower_case(std::string_view words);
// The parts without the spaces around them; none for empty text.
std::vector<std::string> split_at(char separator, std::string_view words);
// "a, b, c and 7 more"
std::string listing(const std::vector<std::string>& names, size_t most = 8);
// Orders digits by their number, so that 2 comes before 10.
bool natural_less(std::string_view a, std::string_view b);

// Absent unless all of `words` is one number.
template <typename Number>
std::optional<Number> to_number(std::string_view words) {
  Number value{};
  const auto [end, error] = std::from_chars(words.data(), words.data() + words.size(), value);
  return error == std::errc() && end == words.data() + words.size() ? std::optional(value) : std::nullopt;
}

}  // namespace ortrain
