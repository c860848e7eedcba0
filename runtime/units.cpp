#include "runtime/units.h"

#include <array>
#include <cctype>
#include <charconv>
#include <cmath>

#include "runtime/error.h"

namespace ortrain {

std::string format_bytes(int64_t bytes) {
  if (bytes < kKiB) return text("{} B", bytes);
  constexpr std::array kUnits{"KiB", "MiB", "GiB", "TiB", "PiB"};
  double amount = static_cast<double>(bytes) / kKiB;
  size_t unit = 0;
  for (; amount >= kKiB && unit + 1 < kUnits.size(); ++unit) amount /= kKiB;
  return text("{:.1f} {}", amount, kUnits[unit]);
}

int64_t parse_bytes(std::string_view size) {
  double amount = 0;
  const char* rest = std::from_chars(size.begin(), size.end(), amount).ptr;
  std::string unit;
  for (char letter : std::string_view(rest, size.end())) {
    if (letter != ' ') unit += static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  }
  const size_t prefix = unit.empty() ? std::string_view::npos : std::string_view("kmgt").find(unit[0]);
  if (prefix != std::string_view::npos) {
    unit.erase(0, 1);
    amount *= std::pow(unit == "b" ? 1000.0 : 1024.0, prefix + 1);
    if (unit == "i" || unit == "ib") unit.clear();
  }
  if (rest == size.begin() || !(unit.empty() || unit == "b") || !(amount >= 0 && amount < 0x1p62)) {
    fail("'{}' is not an amount of memory. Write it as 11GiB, 512MiB or 2GB.", size);
  }
  return static_cast<int64_t>(amount);
}

std::string format_duration(double seconds) {
  const int64_t whole = std::llround(seconds);
  if (seconds < 1) return text("{:.3g} ms", seconds * 1000);
  if (whole < 60) return text("{:.3g} s", seconds);
  if (whole < 3600) return text("{} min {:02} s", whole / 60, whole % 60);
  return text("{} h {:02} min", whole / 3600, whole / 60 % 60);
}

bool matches_glob(std::string_view pattern, std::string_view name) {
  // On a mismatch only the latest star need take one more character.
  size_t star = std::string_view::npos;
  size_t resume = 0;
  size_t p = 0;
  for (size_t n = 0; n < name.size();) {
    if (p < pattern.size() && pattern[p] == '*') {
      star = p++;
      resume = n;
    } else if (p < pattern.size() && (pattern[p] == '?' || pattern[p] == name[n])) {
      ++p;
      ++n;
    } else if (star != std::string_view::npos) {
      p = star + 1;
      n = ++resume;
    } else {
      return false;
    }
  }
  return pattern.find_first_not_of('*', p) == std::string_view::npos;
}

}  // namespace ortrain
