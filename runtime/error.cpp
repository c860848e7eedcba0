#include "runtime/error.h"

#include <fmt/format.h>

namespace ortrain {

std::string format_arguments(fmt::string_view pattern, fmt::format_args arguments) {
  return fmt::vformat(pattern, arguments);
}

}  // namespace ortrain
