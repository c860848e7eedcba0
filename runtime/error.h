// The two kinds of failure: the user's input or machine is at fault, or we are.
#pragma once

#include <fmt/base.h>

#include <stdexcept>
#include <string>

namespace ortrain {

// The input, the options or the machine are at fault. The message names the thing, the cause and a way forward.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A broken invariant: our bug, never the user's.
class InternalError : public std::logic_error {
 public:
  using std::logic_error::logic_error;
};

// Keeps fmt's formatting machinery, which is slow to compile, out of every other file.
std::string format_arguments(fmt::string_view pattern, fmt::format_args arguments);

template <typename... Args>
std::string text(fmt::format_string<Args...> pattern, Args&&... args) {
  return format_arguments(pattern.str, fmt::make_format_args(args...));
}

template <typename... Args>
[[noreturn]] void fail(fmt::format_string<Args...> pattern, Args&&... args) {
  throw Error(text(pattern, std::forward<Args>(args)...));
}

template <typename... Args>
[[noreturn]] void bug(fmt::format_string<Args...> pattern, Args&&... args) {
  throw InternalError(text(pattern, std::forward<Args>(args)...));
}

template <typename... Args>
void check(bool invariant, fmt::format_string<Args...> pattern, Args&&... args) {
  if (!invariant) bug(pattern, std::forward<Args>(args)...);
}

}  // namespace ortrain
