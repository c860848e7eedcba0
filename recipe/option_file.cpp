#include "recipe/option_file.h"

#include <toml++/toml.h>

#include <algorithm>
#include <sstream>

#include "runtime/error.h"
#include "runtime/units.h"

namespace ortrain {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kLargestFile = kMiB;
constexpr std::string_view kFactsTable = "run";

toml::table parsed_file(const fs::path& path) {
  std::error_code error;
  const auto bytes = static_cast<int64_t>(fs::file_size(path, error));
  if (error) fail("cannot read the option file '{}': {}. Check its path.", path.string(), error.message());
  if (bytes > kLargestFile) fail("'{}' is over {}, and no option file.", path.string(), format_bytes(kLargestFile));
  try {
    return toml::parse_file(path.string());
  } catch (const toml::parse_error& fault) {
    fail(
        "'{}', line {}: {}. Save the file as UTF-8, and write each option as name = value, with text in plain quotes, "
        "and in 'single quotes' if it has backslashes.",
        path.string(), fault.source().begin.line, fault.description());
  }
}

std::optional<std::string> word_of(const toml::node& node) {
  if (const auto* word = node.as_string()) return word->get();
  if (const auto* number = node.as_integer()) return text("{}", number->get());
  if (const auto* number = node.as_floating_point()) return text("{}", number->get());
  if (const auto* flag = node.as_boolean()) return flag->get() ? "true" : "false";
  return std::nullopt;
}

// An array repeats an option that may be repeated, and is a list for any other.
Words words_of(const toml::node& node, const Option& option, const std::string& where) {
  Words words;
  const auto take = [&](const toml::node& one) {
    const std::optional<std::string> word = word_of(one);
    if (!word) fail("{}: '{}' takes text, a number, true or false, or a list of them.", where, option.name);
    if (option.is(Option::kRepeatable) || words.empty()) return words.push_back(*word);
    words.front() += "," + *word;
  };
  if (const toml::array* array = node.as_array()) {
    for (const toml::node& element : *array) take(element);
  } else {
    take(node);
  }
  return words;
}

// Flags and numbers stand bare, where that gives the same word back.
void append(toml::array& values, const std::string& word) {
  if (word == "true" || word == "false") return values.push_back(word == "true");
  if (const auto whole = to_number<int64_t>(word); whole && text("{}", *whole) == word) return values.push_back(*whole);
  if (const auto real = to_number<double>(word); real && text("{:g}", *real) == word && text("{}", *real) == word)
    return values.push_back(*real);
  values.push_back(word);
}

std::string printed(const toml::table& table) {
  constexpr auto kFlags = toml::format_flags::allow_unicode_strings | toml::format_flags::relaxed_float_precision;
  std::ostringstream lines;
  lines << toml::toml_formatter(table, kFlags) << '\n';
  return lines.str();
}

}  // namespace

Settings read_option_file(const fs::path& path, Command command) {
  Recipe recipe(command);
  const Options options = options_of(recipe);
  Settings settings;
  for (const auto& [key, node] : parsed_file(path)) {
    if (key == kFactsTable && node.is_table()) continue;
    std::string name(key.str());
    std::ranges::replace(name, '_', '-');
    const std::string where = text("'{}', line {}", path.string(), node.source().begin.line);
    const Option* option = options.find(name);
    if (option == nullptr)
      fail("{}: this command has no option '{}'.{}", where, key.str(), options.suggestion_for(name));
    if (settings.contains(option->name)) fail("{}: '{}' is set twice, under two spellings.", where, option->name);
    if (Words words = words_of(node, *option, where); !words.empty()) settings[option->name] = std::move(words);
  }
  return settings;
}

std::string format_options(Command command, const Settings& settings, const Remarks& reasons) {
  Recipe recipe(command);
  const Options options = options_of(recipe);
  std::string file;
  // A table of one entry each, since toml++ would sort them and has no comments.
  for (const Option& option : options.all()) {
    const auto given = settings.find(option.name);
    if (given == settings.end()) continue;
    if (const auto reason = reasons.find(option.name); reason != reasons.end())
      file += text("\n# {}\n", reason->second);
    toml::array values;
    for (const std::string& word : given->second) append(values, word);
    toml::table entry;
    if (option.is(Option::kRepeatable) || values.size() != 1) {
      entry.insert(option.name, std::move(values));
    } else {
      entry.insert(option.name, std::move(values.front()));
    }
    file += printed(entry);
  }
  return file;
}

std::string format_facts(const Remarks& facts) {
  toml::table entries;
  for (const auto& [name, value] : facts) entries.insert(name, value);
  return "\n" + printed(toml::table{{kFactsTable, std::move(entries)}});
}

}  // namespace ortrain
