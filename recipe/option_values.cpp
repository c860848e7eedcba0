#include "recipe/option_values.h"

#include <algorithm>
#include <cmath>

#include "runtime/error.h"
#include "runtime/units.h"

namespace ortrain {
namespace {

template <typename T>
void parse_number(const std::string& word, T& value, const char* kind) {
  const std::optional<T> number = to_number<T>(std::string_view(word).substr(word.starts_with('+') ? 1 : 0));
  if (!number || !std::isfinite(static_cast<double>(*number))) throw UsageError(text("'{}' is not {}", word, kind));
  value = *number;
}

}  // namespace

void parse_value(const std::string& word, std::string& value) { value = word; }
void parse_value(const std::string& word, double& value) { parse_number(word, value, "a number"); }
void parse_value(const std::string& word, float& value) { parse_number(word, value, "a number"); }
void parse_value(const std::string& word, int64_t& value) { parse_number(word, value, "a whole number"); }
void parse_value(const std::string& word, int& value) { parse_number(word, value, "a whole number"); }
void parse_value(const std::string& word, uint64_t& value) { parse_number(word, value, "a whole number from 0 up"); }

void parse_value(const std::string& word, bool& value) {
  if (word != "true" && word != "false") throw UsageError(text("'{}' is neither true nor false", word));
  value = word == "true";
}

void parse_value(const std::string& word, std::filesystem::path& value) {
  if (word.empty()) throw UsageError("the path is empty");
  value = word;
}

std::vector<int64_t> parse_size(const std::string& size) {
  constexpr int64_t kLongestSide = 100'000'000;
  std::string spelled = size;
  std::ranges::replace_if(spelled, [](char letter) { return letter == 'X' || letter == ','; }, 'x');
  std::vector<int64_t> extents;
  for (const std::string& word : split_at('x', spelled)) extents.push_back(to_number<int64_t>(word).value_or(0));
  if (extents.empty() || std::ranges::min(extents) < 1 || std::ranges::max(extents) > kLongestSide) {
    throw UsageError(
        text("'{}' is not a size such as 512x384, height first, with sides from 1 to {}", size, kLongestSide));
  }
  return extents;
}

std::pair<std::string, std::string> parse_assignment(const std::string& word) {
  const size_t sign = word.find('=');
  if (sign == 0 || sign == std::string::npos || sign + 1 == word.size()) {
    throw UsageError(text("'{}' is not of the form NAME=VALUE", word));
  }
  return {word.substr(0, sign), word.substr(sign + 1)};
}

std::string print_value(const std::string& value) { return value; }
std::string print_value(const std::filesystem::path& value) { return value.empty() ? "" : absolute(value).string(); }
std::string print_value(bool value) { return value ? "true" : "false"; }
std::string print_value(double value) { return text("{}", value); }
std::string print_value(float value) { return text("{}", value); }
std::string print_value(int64_t value) { return text("{}", value); }
std::string print_value(uint64_t value) { return text("{}", value); }
std::string print_value(int value) { return text("{}", value); }

std::string print_size(const std::vector<int64_t>& size) {
  std::string word = print_value(size);
  std::ranges::replace(word, ',', 'x');
  return word;
}

std::string print_bytes(int64_t bytes) {
  for (const auto& [unit, name] : {std::pair(kGiB, "GiB"), std::pair(kMiB, "MiB"), std::pair(kKiB, "KiB")}) {
    if (bytes > 0 && bytes % unit == 0) return text("{}{}", bytes / unit, name);
  }
  return print_value(bytes);
}

}  // namespace ortrain
