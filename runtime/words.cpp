#include "runtime/words.h"

#include <algorithm>

#include "runtime/error.h"

namespace ortrain {
namespace {

// Puts each number's length before it, so that plain comparison orders numbers by value.
std::string natural_key(std::string_view name) {
  std::string key;
  for (size_t at = 0; at < name.size();) {
    const size_t end = std::min(name.find_first_not_of("0123456789", at), name.size());
    if (end == at) {
      key += name[at++];
      continue;
    }
    at = std::min(name.find_first_not_of('0', at), end - 1);
    key += {'0', static_cast<char>(end - at)};
    key += name.substr(at, end - at);
    at = end;
  }
  return key;
}

}  // namespace

std::string lower_case(std::string_view words) {
  std::string result(words);
  for (char& letter : result) {
    if (letter >= 'A' && letter <= 'Z') letter += 'a' - 'A';
  }
  return result;
}

std::vector<std::string> split_at(char separator, std::string_view words) {
  std::vector<std::string> parts;
  for (size_t begin = 0; !words.empty() && begin <= words.size();) {
    const size_t end = std::min(words.find(separator, begin), words.size());
    std::string_view part = words.substr(begin, end - begin);
    while (part.starts_with(' ')) part.remove_prefix(1);
    while (part.ends_with(' ')) part.remove_suffix(1);
    parts.emplace_back(part);
    begin = end + 1;
  }
  return parts;
}

std::string listing(const std::vector<std::string>& names, size_t most) {
  std::string result;
  for (size_t i = 0; i < std::min(names.size(), most); ++i) result += (i == 0 ? "" : ", ") + names[i];
  return names.size() > most ? text("{} and {} more", result, names.size() - most) : result;
}

bool natural_less(std::string_view a, std::string_view b) {
  const int order = natural_key(a).compare(natural_key(b));
  return order == 0 ? a < b : order < 0;
}

}  // namespace ortrain
