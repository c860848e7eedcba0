// libpng and libjpeg report a failure by a long jump. This turns it into a return value.
#pragma once

#include <csetjmp>
#include <string>

namespace ortrain::data {

struct JumpGuard {
  std::jmp_buf target{};
  std::string message;

  // The jump skips destructors, so `calls` must own nothing.
  template <typename Calls>
  bool succeeds(const Calls& calls) {
    if (setjmp(target) != 0) return false;
    calls();
    return true;
  }

  [[noreturn]] void jump(const char* cause) {
    message = cause;
    std::longjmp(target, 1);
  }
};

}  // namespace ortrain::data
