#include "recipe/options.h"

#include <algorithm>
#include <numeric>

#include "runtime/error.h"
#include "runtime/units.h"

namespace ortrain {
namespace {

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

Option& Option::with(unsigned more_traits) {
  traits |= more_traits;
  return *this;
}

Option& Option::also(std::string other_name) {
  alias = std::move(other_name);
  return *this;
}

Option& Option::rival_of(std::vector<std::string> names) {
  rivals = std::move(names);
  return *this;
}

Option& Option::part_of(std::string option) {
  whole = std::move(option);
  return *this;
}

Option& Option::only_with(std::string needed, std::function<bool()> holds) {
  condition = std::move(needed);
  has_effect = std::move(holds);
  return *this;
}

void Options::group(std::string title, unsigned commands, unsigned traits) {
  group_ = std::move(title);
  commands_ = commands;
  traits_ = traits;
}

void Options::keep_only(Command command) {
  std::erase_if(options_, [&](const Option& option) { return (option.commands & command) == 0; });
}

Option& Options::custom(std::string name, std::string placeholder, std::string help,
                        std::function<void(const std::string&)> parse, std::function<Words()> print) {
  return options_.emplace_back(Option{std::move(name), std::move(placeholder), std::move(help), std::move(parse),
                                      std::move(print), group_, commands_, traits_});
}

Option& Options::flag(std::string name, std::string help, bool& field, bool when_given) {
  return custom(
      std::move(name), "", std::move(help),
      [&field, when_given](const std::string& word) {
        parse_value(word, field);
        field = field == when_given;
      },
      [&field, when_given] { return field == when_given ? Words{"true"} : Words{}; });
}

Option& Options::size(std::string name, std::string help, std::vector<int64_t>& field) {
  return custom(
      std::move(name), "HxW", std::move(help), [&field](const std::string& word) { field = parse_size(word); },
      [&field] { return one_word(print_size(field)); });
}

Option& Options::bytes(std::string name, std::string help, std::optional<int64_t>& field) {
  return custom(
      std::move(name), "SIZE", std::move(help), [&field](const std::string& word) { field = parse_bytes(word); },
      [&field] { return field ? Words{print_bytes(*field)} : Words{}; });
}

Option& Options::named_paths(std::string name, std::string help, std::map<std::string, std::filesystem::path>& field) {
  const auto parse = [&field](const std::string& word) {
    const auto [input, path] = parse_assignment(word);
    field[input] = path;
  };
  const auto print = [&field] {
    Words words;
    for (const auto& [input, path] : field) words.push_back(input + "=" + print_value(path));
    return words;
  };
  return custom(std::move(name), "NAME=PATH", std::move(help), parse, print)
      .with(Option::kRepeatable | Option::kRead | Option::kLocal);
}

Option& Options::checked(std::string name, std::string placeholder, std::string help, std::string& field,
                         std::function<void(const std::string&)> check) {
  const auto parse = [&field, check = std::move(check)](const std::string& word) {
    check(word);
    field = word;
  };
  return custom(std::move(name), std::move(placeholder), std::move(help), parse, [&field] { return one_word(field); });
}

size_t Options::position_of(const std::string& word, const std::string& option, const Words& names) {
  const auto found = std::ranges::find(names, word);
  if (found == names.end()) fail("--{} takes one of {}, not '{}'.", option, listing(names), word);
  return found - names.begin();
}

const Option* Options::find(const std::string& name) const {
  const auto found = std::ranges::find_if(
      options_, [&](const Option& option) { return option.name == name || (!name.empty() && option.alias == name); });
  return found == options_.end() ? nullptr : &*found;
}

std::string Options::suggestion_for(const std::string& name) const {
  std::vector<std::string> names;
  for (const Option& option : options_) {
    if (option.is(Option::kPositional)) continue;
    names.push_back(option.name);
    if (!option.alias.empty()) names.push_back(option.alias);
  }
  const std::string guess = closest(name, names);
  return guess.empty() ? "" : text(" Did you mean --{}?", guess);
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
