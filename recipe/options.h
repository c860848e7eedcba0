// What a row of the table of options is, and the kinds of rows.
#pragma once

#include <functional>

#include "recipe/option_values.h"
#include "training/run/settings.h"

namespace ortrain {

// A bit each, so that a row can name all the commands that take it.
enum Command : unsigned {
  kTrain = 1 << 0,
  kEval = 1 << 1,
  kInfer = 1 << 2,
  kOptimize = 1 << 3,
  kProfile = 1 << 4,
  kInspect = 1 << 5,
  kDevices = 1 << 6,
  kNewUNet = 1 << 7,
  kNewCells = 1 << 8,
  kNewRecipe = 1 << 9,
  kExport = 1 << 10,
};

struct Option {
  // Without any, an option is recorded with a run, may change on resuming, and is the same on all ranks.
  enum Trait : unsigned {
    kPositional = 1 << 0,
    kRequired = 1 << 1,
    kRepeatable = 1 << 2,
    kRead = 1 << 3,        // Names files that are read, which no output may replace.
    kLocal = 1 << 4,       // May differ between ranks.
    kUnrecorded = 1 << 5,  // Concerns one call, and is left out of what repeats or resumes a run.
    kFixed = 1 << 6,       // May not change on resuming.
    kKept = 1 << 7,        // A trained model remembers it in its card.
    kOfModel = 1 << 8,     // Takes effect when the model is opened on its devices.
    kOfFiles = 1 << 9,     // Has no meaning for batches from an iterable.
    kPath = 1 << 10,
  };

  std::string name;         // Without dashes.
  std::string placeholder;  // Empty for a flag.
  std::string help;
  std::function<void(const std::string&)> parse;  // Into the field.
  std::function<Words()> print;                   // From the field; none if that is absent.
  std::string group;
  unsigned commands = 0;
  unsigned traits = 0;
  std::string alias;
  std::vector<std::string> rivals;  // Other ways to say the same thing, of which only one may be given.
  std::string whole;                // The option that this one refines. The card's value goes when that one's does.
  std::string condition;            // For people, what it needs to have an effect: "--schedule step".
  std::function<bool()> has_effect = [] { return true; };

  bool is(Trait trait) const { return (traits & trait) != 0; }
  std::string shown_name() const { return is(kPositional) ? placeholder : "--" + name; }

  Option& with(unsigned more_traits);
  Option& also(std::string other_name);
  Option& rival_of(std::vector<std::string> names);
  Option& part_of(std::string option);
  Option& only_with(std::string needed, std::function<bool()> holds);
};

// Rows refer to the fields that they were given, which must outlive them.
class Options {
 public:
  // The rows that follow stand under this heading in the help, belong to these commands and have these traits.
  void group(std::string title, unsigned commands, unsigned traits = 0);
  void keep_only(Command command);

  Option& custom(std::string name, std::string placeholder, std::string help,
                 std::function<void(const std::string&)> parse, std::function<Words()> print);
  // Sets the field to `when_given`.
  Option& flag(std::string name, std::string help, bool& field, bool when_given = true);
  Option& size(std::string name, std::string help, std::vector<int64_t>& field);
  Option& bytes(std::string name, std::string help, std::optional<int64_t>& field);
  Option& named_paths(std::string name, std::string help, std::map<std::string, std::filesystem::path>& field);
  // A word that is kept as it is, once `check` has not thrown.
  Option& checked(std::string name, std::string placeholder, std::string help, std::string& field,
                  std::function<void(const std::string&)> check);

  // A vector takes a list with commas.
  template <typename T>
  Option& value(std::string name, std::string placeholder, std::string help, T& field) {
    return custom(
               std::move(name), std::move(placeholder), std::move(help),
               [&field](const std::string& word) { parse_value(word, field); },
               [&field] { return one_word(print_value(field)); })
        .with(std::is_same_v<T, std::filesystem::path> ? Option::kPath | Option::kLocal : 0U);
  }

  // Each time that it is given adds an element.
  template <typename T>
  Option& repeated(std::string name, std::string placeholder, std::string help, std::vector<T>& field) {
    return custom(
               std::move(name), std::move(placeholder), std::move(help),
               [&field](const std::string& word) { parse_value(word, field.emplace_back()); },
               [&field] {
                 Words words;
                 for (const T& element : field) words.push_back(print_value(element));
                 return words;
               })
        .with(Option::kRepeatable);
  }

  // `names` are in the order of the field's values.
  template <typename T>
  Option& choice(const std::string& name, std::string help, T& field, const Words& names) {
    return custom(
        name, "NAME", std::move(help),
        [=, &field](const std::string& word) { field = static_cast<T>(position_of(word, name, names)); },
        [names, &field] { return Words{names[static_cast<size_t>(field)]}; });
  }

  template <typename T>
  Option& choice(const std::string& name, std::string help, std::optional<T>& field, const Words& names) {
    return custom(
        name, "NAME", std::move(help),
        [=, &field](const std::string& word) { field = static_cast<T>(position_of(word, name, names)); },
        [names, &field] { return field ? Words{names[static_cast<size_t>(*field)]} : Words{}; });
  }

  const std::vector<Option>& all() const { return options_; }
  // By its name or alias; null if there is none.
  const Option* find(const std::string& name) const;
  // " Did you mean --steps?", or nothing.
  std::string suggestion_for(const std::string& name) const;

  static Words one_word(std::string word) { return word.empty() ? Words{} : Words{std::move(word)}; }

 private:
  static size_t position_of(const std::string& word, const std::string& option, const Words& names);

  std::vector<Option> options_;
  std::string group_;
  unsigned commands_ = 0;
  unsigned traits_ = 0;
};

// The candidate that `word` is most likely a slip for, or nothing.
std::string closest(const std::string& word, const std::vector<std::string>& candidates);

}  // namespace ortrain
