// Metadata in JSON, within limits.
#pragma once

#include <nlohmann/json.hpp>

#include "data/formats/bytes.h"

namespace ortrain::data {

using Json = nlohmann::json;

inline constexpr int64_t kMostMetadataBytes = 64 << 20;

// A value that is_discarded() if the text is no JSON.
inline Json parse_json(const std::filesystem::path& path, std::string_view text) {
  constexpr int kMostDepth = 64;
  if (std::ssize(text) > kMostMetadataBytes) fail_damaged(path, "its metadata is over the limit of 64 MiB");
  int depth = 0;
  bool in_text = false;
  for (size_t at = 0; at < text.size(); ++at) {
    const char letter = text[at];
    if (letter == '\\') ++at;
    if (letter == '"') in_text = !in_text;
    if (!in_text) depth += (letter == '[' || letter == '{' ? 1 : 0) - (letter == ']' || letter == '}' ? 1 : 0);
    if (depth > kMostDepth) fail_damaged(path, "its metadata is nested beyond the limit of 64 levels");
  }
  return Json::parse(text, nullptr, false);
}

}  // namespace ortrain::data
