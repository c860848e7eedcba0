// The options of a command, as plain data: their names, their help, and where their values go.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

namespace ortrain {

// A wrong call, as opposed to wrong input.
class UsageError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// What was given, by option name without dashes. A flag is "true" or "false".
using Arguments = std::map<std::string, std::vector<std::string>>;

// Each throws a UsageError for text that is not of its kind.
void parse_value(const std::string& word, std::string& value);
void parse_value(const std::string& word, std::filesystem::path& value);
void parse_value(const std::string& word, double& value);
void parse_value(const std::string& word, float& value);
void parse_value(const std::string& word, int64_t& value);
void parse_value(const std::string& word, uint64_t& value);
void parse_value(const std::string& word, int& value);
std::vector<std::string> split_list(const std::string& list, char separator = ',');
std::vector<int64_t> parse_size(const std::string& size);                       // "512x384"
std::pair<std::string, std::string> parse_assignment(const std::string& word);  // "NAME=VALUE"

template <typename T>
void parse_value(const std::string& word, std::optional<T>& value) {
  parse_value(word, value.emplace());
}

template <typename T>
void parse_value(const std::string& list, std::vector<T>& values) {
  for (const std::string& word : split_list(list)) parse_value(word, values.emplace_back());
}

// What another option must be for an option to have any effect.
struct Condition {
  std::string option;
  std::string wanted;  // For people: "--schedule step".
  // Of that option's value or default, which is empty if it has neither.
  std::function<bool(const std::string&)> holds;

  static Condition one_of(const std::string& option, const std::vector<std::string>& values);
  static Condition given(const std::string& option);
};

struct Option {
  using Taker = std::function<void(const std::string&)>;

  std::string name;         // Without dashes.
  std::string placeholder;  // Empty for a flag.
  std::string help;
  Taker take;
  std::string group;
  std::string alias;
  std::string fallback;  // The default, as it would be typed.
  bool is_positional = false;
  bool is_required = false;
  bool is_repeatable = false;
  bool is_path = false;
  bool is_recorded = true;  // Whether it belongs in the file from which a run can be repeated.
  std::optional<Condition> condition;

  Option& positional() { return set(is_positional).required(); }
  Option& required() { return set(is_required); }
  Option& repeatable() { return set(is_repeatable); }
  Option& path() { return set(is_path); }
  Option& unrecorded();
  Option& also(std::string other_name);
  Option& by_default(std::string value);
  Option& only_with(Condition needed);

  std::string shown_name() const { return is_positional ? placeholder : "--" + name; }

 private:
  Option& set(bool& property);
};

class Options {
 public:
  // The heading in the help of the options that follow.
  void group(std::string title) { group_ = std::move(title); }

  Option& custom(std::string name, std::string placeholder, std::string help, Option::Taker take);
  // Sets `target` to `when_given`.
  Option& flag(std::string name, std::string help, bool& target, bool when_given = true);
  Option& size(std::string name, std::string help, std::vector<int64_t>& target);

  // A number's present value is its default, and a vector takes a list.
  template <typename T>
  Option& value(std::string name, std::string placeholder, std::string help, T& target) {
    Option& option = custom(std::move(name), std::move(placeholder), std::move(help),
                            [&target](const std::string& word) { parse_value(word, target); });
    if constexpr (std::is_arithmetic_v<T>) option.fallback = format_number(target);
    option.is_path = std::is_same_v<T, std::filesystem::path>;
    return option;
  }

  template <typename T, typename Result>
  Option& parsed(std::string name, std::string placeholder, std::string help, T& target,
                 Result (*parse)(const std::string&)) {
    return custom(std::move(name), std::move(placeholder), std::move(help),
                  [&target, parse](const std::string& word) { target = parse(word); });
  }

  const std::vector<Option>& all() const { return options_; }
  // By its name or alias; null if there is none.
  const Option* find(const std::string& name) const;
  // " Did you mean --steps?", or nothing.
  std::string suggestion_for(const std::string& name) const;
  bool has_effect(const Option& option, const Arguments& arguments) const;
  // Hands every option its values. Throws an Error for one that would have no effect.
  void apply(const Arguments& arguments) const;

 private:
  static std::string format_number(double number);

  std::vector<Option> options_;
  std::string group_ = "Options";
};

// The candidate that `word` is most likely a slip for, or nothing.
std::string closest(const std::string& word, const std::vector<std::string>& candidates);

}  // namespace ortrain
