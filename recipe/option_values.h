// The values of options, from words and back.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "runtime/words.h"

namespace ortrain {

// A wrong call, as opposed to wrong input.
class UsageError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Each throws a UsageError for text that is not of its kind.
void parse_value(const std::string& word, std::string& value);
void parse_value(const std::string& word, std::filesystem::path& value);
void parse_value(const std::string& word, bool& value);
void parse_value(const std::string& word, double& value);
void parse_value(const std::string& word, float& value);
void parse_value(const std::string& word, int64_t& value);
void parse_value(const std::string& word, uint64_t& value);
void parse_value(const std::string& word, int& value);
std::vector<int64_t> parse_size(const std::string& size);                       // "512x384"
std::pair<std::string, std::string> parse_assignment(const std::string& word);  // "NAME=VALUE"

// Each gives the word that parses to the value, which is empty for a value that is absent. Paths become absolute.
std::string print_value(const std::string& value);
std::string print_value(const std::filesystem::path& value);
std::string print_value(bool value);
std::string print_value(double value);
std::string print_value(float value);
std::string print_value(int64_t value);
std::string print_value(uint64_t value);
std::string print_value(int value);
std::string print_size(const std::vector<int64_t>& size);
std::string print_bytes(int64_t bytes);

template <typename T>
void parse_value(const std::string& word, std::optional<T>& value) {
  parse_value(word, value.emplace());
}

template <typename T>
std::string print_value(const std::optional<T>& value) {
  return value ? print_value(*value) : "";
}

template <typename T>
void parse_value(const std::string& list, std::vector<T>& values) {
  for (const std::string& word : split_at(',', list)) parse_value(word, values.emplace_back());
}

template <typename T>
std::string print_value(const std::vector<T>& values) {
  std::string list;
  for (const T& value : values) list += (list.empty() ? "" : ",") + print_value(value);
  return list;
}

}  // namespace ortrain
