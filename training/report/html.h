// Users' text stays text in a page.
#pragma once

#include <string>
#include <string_view>

namespace ortrain {

inline std::string escape_html(std::string_view words) {
  std::string html;
  for (const char letter : words) {
    const bool special = std::string_view("&<>\"'").find(letter) != std::string_view::npos;
    html += special ? "&#" + std::to_string(letter) + ";" : std::string(1, letter);
  }
  return html;
}

}  // namespace ortrain
