#include "tests/support/support.h"

#include <gtest/gtest.h>

#include <cmath>
#include <cstdlib>

#include "runtime/error.h"
#include "runtime/random.h"

namespace ortrain::testing {

ScratchFolder::ScratchFolder() {
  std::string name = std::filesystem::temp_directory_path() / "ortrain-test-XXXXXX";
  check(mkdtemp(name.data()) != nullptr, "cannot make a scratch folder");
  path_ = name;
}

ScratchFolder::~ScratchFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

Tensor random_tensor(const Shape& shape, uint64_t seed, float low, float high) {
  Tensor tensor(shape);
  uint64_t counter = 0;
  for (float& value : tensor.floats()) value = low + (high - low) * uniform(mix(seed), counter++);
  return tensor;
}

double relative_error(const Tensor& got, const Tensor& expected) {
  if (got.shape() != expected.shape()) return INFINITY;
  double difference = 0;
  double norm = 0;
  for (int64_t i = 0; i < got.size(); ++i) {
    difference += std::pow(got.at(i) - expected.at(i), 2);
    norm += std::pow(expected.at(i), 2);
  }
  return std::isnan(difference) ? INFINITY : std::sqrt(difference / std::max(norm, 1e-60));
}

void expect_error(const std::function<void()>& action, std::initializer_list<std::string_view> words) {
  try {
    action();
    ADD_FAILURE() << "no error was raised";
  } catch (const Error& error) {
    const std::string_view message = error.what();
    for (std::string_view word : words) {
      EXPECT_NE(message.find(word), std::string_view::npos) << "'" << word << "' is not in: " << message;
    }
  }
}

}  // namespace ortrain::testing
