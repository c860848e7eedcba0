#include "cli/option_file.h"

#include <toml++/toml.h>

#include <algorithm>
#include <bit>
#include <fstream>

#include "cli/console.h"
#include "runtime/error.h"
#include "runtime/units.h"
#include "training/run/run_folder.h"

namespace ortrain {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kLargestFile = kMiB;
constexpr std::string_view kFactsTable = "run";
// Of each pair only one may be given.
constexpr std::pair<const char*, const char*> kRivals[] = {{"steps", "epochs"},
                                                           {"resume", "overwrite"},
                                                           {"val-split", "val-images"},
                                                           {"val-split", "val-masks"},
                                                           {"val-split", "val-input"}};

void append_utf8(std::string& utf8, char32_t code) {
  const int tail = code < 0x80 ? 0 : code < 0x800 ? 1 : code < 0x10000 ? 2 : 3;
  utf8 += static_cast<char>(tail == 0 ? code : (0xff80 >> tail) | (code >> (6 * tail)));
  for (int i = tail - 1; i >= 0; --i) utf8 += static_cast<char>(0x80 | ((code >> (6 * i)) & 0x3f));
}

std::string from_utf16(std::string_view bytes, bool big_endian) {
  const auto unit = [&](size_t at) -> char32_t {
    return static_cast<uint8_t>(bytes[at + (big_endian ? 0 : 1)]) << 8 |
           static_cast<uint8_t>(bytes[at + (big_endian ? 1 : 0)]);
  };
  std::string utf8;
  for (size_t at = 0; at + 1 < bytes.size(); at += 2) {
    char32_t code = unit(at);
    if ((code & 0xfc00) == 0xd800 && at + 3 < bytes.size()) {
      at += 2;
      code = 0x10000 + ((code & 0x3ff) << 10) + (unit(at) & 0x3ff);
    }
    append_utf8(utf8, code);
  }
  return utf8;
}

std::string from_windows_1252(std::string_view bytes) {
  constexpr std::u32string_view kFrom0x80 = U"€\x81‚ƒ„…†‡ˆ‰Š‹Œ\x8dŽ\x8f\x90‘’“”•–—˜™š›œ\x9džŸ";
  std::string utf8;
  for (const char letter : bytes) {
    const auto byte = static_cast<uint8_t>(letter);
    append_utf8(utf8, byte >= 0x80 && byte < 0xa0 ? kFrom0x80[byte - 0x80] : byte);
  }
  return utf8;
}

bool is_utf8(std::string_view bytes) {
  int owed = 0;
  for (const char letter : bytes) {
    const int ones = std::countl_one(static_cast<uint8_t>(letter));
    if ((ones == 1) != (owed > 0) || ones > 4) return false;
    owed = ones == 1 ? owed - 1 : std::max(ones - 1, 0);
  }
  return owed == 0;
}

std::string as_utf8(std::string_view bytes) {
  if (bytes.starts_with("\xff\xfe") || bytes.starts_with("\xfe\xff"))
    return from_utf16(bytes.substr(2), bytes[0] == '\xfe');
  if (bytes.size() >= 2 && (bytes[0] == 0) != (bytes[1] == 0)) return from_utf16(bytes, bytes[0] == 0);
  if (bytes.starts_with("\xef\xbb\xbf")) bytes.remove_prefix(3);
  return is_utf8(bytes) ? std::string(bytes) : from_windows_1252(bytes);
}

std::string read_text(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  std::string bytes(kLargestFile + 1, '\0');
  if (!file || is_directory(path)) fail("cannot read the option file '{}'. Check its path.", path.string());
  bytes.resize(file.read(bytes.data(), std::ssize(bytes)).gcount());
  if (std::ssize(bytes) > kLargestFile)
    fail("'{}' is over {}, and no option file.", path.string(), format_bytes(kLargestFile));
  std::string content;
  char previous = 0;
  for (const char letter : as_utf8(bytes)) {
    if (letter != '\n' || previous != '\r') content += letter == '\r' ? '\n' : letter;
    previous = letter;
  }
  if (content.ends_with('\x1a')) content.pop_back();  // DOS's end of file.
  return content;
}

std::optional<std::string> word_of(const toml::node& node) {
  if (const auto* word = node.as_string()) return word->get();
  if (const auto* number = node.as_integer()) return text("{}", number->get());
  if (const auto* number = node.as_floating_point()) return text("{}", number->get());
  if (const auto* flag = node.as_boolean()) return flag->get() ? "true" : "false";
  return std::nullopt;
}

// An array repeats an option that may be repeated, and is a list for any other.
std::vector<std::string> words_of(const toml::node& node, const Option& option, const std::string& where) {
  std::vector<std::string> words;
  const auto take = [&](const toml::node& one) {
    const std::optional<std::string> word = word_of(one);
    if (!word) fail("{}: '{}' takes text, a number, true or false, or a list of them.", where, option.name);
    if (option.is_repeatable || words.empty()) return words.push_back(*word);
    words.front() += "," + *word;
  };
  if (const toml::array* array = node.as_array()) {
    for (const toml::node& element : *array) take(element);
  } else {
    take(node);
  }
  return words;
}

std::string toml_string(std::string_view word) {
  std::string result = "\"";
  for (const char letter : word) {
    if (letter == '"' || letter == '\\') result += '\\';
    const bool is_control = static_cast<uint8_t>(letter) < 0x20 || letter == 0x7f;
    result += is_control ? text("\\u{:04x}", static_cast<int>(letter)) : std::string(1, letter);
  }
  return result + '"';
}

bool is_plain_number(const std::string& word) {
  double number = 0;
  try {
    parse_value(word, number);
  } catch (const UsageError&) {
    return false;
  }
  return word == text("{}", number);
}

std::string toml_value(const Option& option, const std::string& word) {
  if (option.is_path) {
    const size_t start = option.placeholder.starts_with("NAME=") ? word.find('=') + 1 : 0;
    return toml_string(word.substr(0, start) + fs::absolute(word.substr(start)).string());
  }
  return option.placeholder.empty() || is_plain_number(word) ? word : toml_string(word);
}

}  // namespace

Arguments read_option_file(const fs::path& path, const Options& options) {
  toml::table table;
  try {
    table = toml::parse(read_text(path));
  } catch (const toml::parse_error& error) {
    fail(
        "'{}', line {}: {}. Write each option as name = value, with text in plain quotes, and in 'single quotes' if it "
        "has backslashes.",
        path.string(), error.source().begin.line, error.description());
  }
  Arguments arguments;
  for (const auto& [key, node] : table) {
    if (key == kFactsTable && node.is_table()) continue;
    std::string name(key.str());
    std::ranges::replace(name, '_', '-');
    const std::string where = text("'{}', line {}", path.string(), node.source().begin.line);
    const Option* option = options.find(name);
    if (option == nullptr)
      fail("{}: this command has no option '{}'.{}", where, key.str(), options.suggestion_for(name));
    if (arguments.contains(option->name)) fail("{}: '{}' is set twice, under two spellings.", where, option->name);
    if (auto words = words_of(node, *option, where); !words.empty()) arguments[option->name] = std::move(words);
  }
  return arguments;
}

void add_stored(Arguments& arguments, Arguments stored, const Options& options) {
  const Arguments typed = arguments;
  const auto is_typed = [&](const char* name) { return typed.contains(name) && typed.at(name).back() != "false"; };
  for (const auto& [one, other] : kRivals) {
    if (is_typed(one)) stored.erase(other);
    if (is_typed(other)) stored.erase(one);
  }
  for (const Option& option : options.all()) {
    if (option.condition && typed.contains(option.condition->option) && !options.has_effect(option, typed))
      stored.erase(option.name);
  }
  arguments.merge(stored);
}

std::string format_option_file(const Options& options, const Arguments& arguments,
                               const std::vector<std::pair<std::string, std::string>>& facts) {
  std::string file = text("{} --config THIS-FILE --out FOLDER\n", kOptionFileOpening);
  for (const Option& option : options.all()) {
    const auto given = arguments.find(option.name);
    if (!option.is_recorded || (given == arguments.end() && option.fallback.empty())) continue;
    if (!options.has_effect(option, arguments)) continue;
    std::string values;
    for (const std::string& word : given == arguments.end() ? std::vector{option.fallback} : given->second) {
      values += (values.empty() ? "" : ", ") + toml_value(option, word);
    }
    file += option.is_repeatable ? text("{} = [{}]\n", option.name, values) : text("{} = {}\n", option.name, values);
  }
  file += text("\n[{}]\n", kFactsTable);
  for (const auto& [name, value] : facts) file += text("{} = {}\n", name, toml_string(value));
  return file;
}

std::string option_file_of(const RunStart& start, const Options& options, const Arguments& arguments) {
  return format_option_file(options, arguments,
                            {{"ortrain", ORTRAIN_VERSION},
                             {"devices", format_devices(start.plan)},
                             {"hardware", start.hardware},
                             {"precision", name_of(start.precision)}});
}

}  // namespace ortrain
