#include "cli/options.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <numeric>

#include "runtime/error.h"

namespace ortrain {
namespace {

template <typename T>
void parse_number(const std::string& word, T& value, const char* kind) {
  const char* end = word.data() + word.size();
  const auto result = std::from_chars(word.data() + (word.starts_with('+') ? 1 : 0), end, value);
  if (result.ec != std::errc() || result.ptr != end || !std::isfinite(static_cast<double>(value))) {
    throw UsageError(text("'{}' is not {}", word, kind));
  }
}

size_t edit_distance(const std::string& a, const std::string& b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j < row.size(); ++j) {
      const size_t replaced = diagonal + (letter == b[j - 1] ? 0 : 1);
      diagonal = row[j];
      row[j] = std::min({replaced, row[j] + 1, row[j - 1] + 1});
    }
  }
  return row.back();
}

}  // namespace

void parse_value(const std::string& word, std::string& value) { value = word; }
void parse_value(const std::string& word, double& value) { parse_number(word, value, "a number"); }
void parse_value(const std::string& word, float& value) { parse_number(word, value, "a number"); }
void parse_value(const std::string& word, int64_t& value) { parse_number(word, value, "a whole number"); }
void parse_value(const std::string& word, int& value) { parse_number(word, value, "a whole number"); }
void parse_value(const std::string& word, uint64_t& value) { parse_number(word, value, "a whole number from 0 up"); }

void parse_value(const std::string& word, std::filesystem::path& value) {
  if (word.empty()) throw UsageError("the path is empty");
  value = word;
}

std::vector<std::string> split_list(const std::string& list, char separator) {
  std::vector<std::string> words;
  for (size_t begin = 0; begin <= list.size();) {
    const size_t end = std::min(list.find(separator, begin), list.size());
    std::string word = list.substr(begin, end - begin);
    word.erase(word.find_last_not_of(' ') + 1).erase(0, word.find_first_not_of(' '));
    words.push_back(std::move(word));
    begin = end + 1;
  }
  return words;
}

std::vector<int64_t> parse_size(const std::string& size) {
  constexpr int64_t kLongestSide = 100'000'000;
  std::string spelled = size;
  std::ranges::replace_if(spelled, [](char letter) { return letter == 'X' || letter == ','; }, 'x');
  std::vector<int64_t> extents;
  for (const std::string& word : split_list(spelled, 'x')) {
    int64_t& extent = extents.emplace_back();
    const char* end = word.data() + word.size();
    if (std::from_chars(word.data(), end, extent).ptr != end || extent < 1 || extent > kLongestSide) {
      throw UsageError(
          text("'{}' is not a size such as 512x384, height first, with sides from 1 to {}", size, kLongestSide));
    }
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

Condition Condition::one_of(const std::string& option, const std::vector<std::string>& values) {
  std::string wanted;
  for (const std::string& value : values) wanted += wanted.empty() ? text("--{} {}", option, value) : " or " + value;
  return {option, wanted, [values](const std::string& value) { return std::ranges::count(values, value) > 0; }};
}

Condition Condition::given(const std::string& option) {
  return {option, "--" + option, [](const std::string& value) { return !value.empty() && value != "false"; }};
}

Option& Option::set(bool& property) {
  property = true;
  return *this;
}

Option& Option::unrecorded() {
  is_recorded = false;
  return *this;
}

Option& Option::also(std::string other_name) {
  alias = std::move(other_name);
  return *this;
}

Option& Option::by_default(std::string value) {
  fallback = std::move(value);
  return *this;
}

Option& Option::only_with(Condition needed) {
  condition = std::move(needed);
  return *this;
}

std::string Options::format_number(double number) { return text("{:g}", number); }

Option& Options::custom(std::string name, std::string placeholder, std::string help, Option::Taker take) {
  return options_.emplace_back(
      Option{std::move(name), std::move(placeholder), std::move(help), std::move(take), group_});
}

Option& Options::flag(std::string name, std::string help, bool& target, bool when_given) {
  return custom(std::move(name), "", std::move(help), [&target, when_given](const std::string& word) {
    if (word != "true" && word != "false") throw UsageError(text("'{}' is neither true nor false", word));
    target = (word == "true") == when_given;
  });
}

Option& Options::size(std::string name, std::string help, std::vector<int64_t>& target) {
  return parsed(std::move(name), "HxW", std::move(help), target, parse_size);
}

const Option* Options::find(const std::string& name) const {
  const auto found = std::ranges::find_if(
      options_, [&](const Option& option) { return option.name == name || (!name.empty() && option.alias == name); });
  return found == options_.end() ? nullptr : &*found;
}

std::string Options::suggestion_for(const std::string& name) const {
  std::vector<std::string> names;
  for (const Option& option : options_) {
    if (option.is_positional) continue;
    names.push_back(option.name);
    if (!option.alias.empty()) names.push_back(option.alias);
  }
  const std::string guess = closest(name, names);
  return guess.empty() ? "" : text(" Did you mean --{}?", guess);
}

bool Options::has_effect(const Option& option, const Arguments& arguments) const {
  if (!option.condition) return true;
  const auto given = arguments.find(option.condition->option);
  return option.condition->holds(given != arguments.end() ? given->second.back()
                                                          : find(option.condition->option)->fallback);
}

void Options::apply(const Arguments& arguments) const {
  for (const Option& option : options_) {
    if (option.is_required && !arguments.contains(option.name))
      throw UsageError(text("{} is required.", option.shown_name()));
  }
  for (const Option& option : options_) {
    const auto given = arguments.find(option.name);
    if (given == arguments.end()) continue;
    try {
      for (const std::string& word : given->second) option.take(word);
    } catch (const UsageError& error) {
      throw UsageError(text("{}: {}.", option.shown_name(), error.what()));
    }
  }
  for (const Option& option : options_) {
    if (arguments.contains(option.name) && !has_effect(option, arguments))
      fail("--{} has no effect without {}. Give that too, or leave it out.", option.name, option.condition->wanted);
  }
}

std::string closest(const std::string& word, const std::vector<std::string>& candidates) {
  std::string best;
  size_t least = std::max<size_t>(word.size() / 3, 2) + 1;
  for (const std::string& candidate : candidates) {
    // "batch-size" for "batch", and "checkpoint" for "checkpoint-every".
    const bool shares_start = word.size() > 2 && (word.starts_with(candidate) || candidate.starts_with(word));
    const size_t distance = std::min(edit_distance(word, candidate), shares_start ? size_t{2} : SIZE_MAX);
    if (distance < least && distance < word.size()) {
      least = distance;
      best = candidate;
    }
  }
  return best;
}

}  // namespace ortrain
