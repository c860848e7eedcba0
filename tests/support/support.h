// Small helpers that tests of every folder use.
#pragma once

#include <filesystem>
#include <functional>
#include <initializer_list>
#include <string_view>

#include "runtime/tensor.h"

namespace ortrain::testing {

// A fresh folder that vanishes with the object.
class ScratchFolder {
 public:
  ScratchFolder();
  ~ScratchFolder();
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;

  const std::filesystem::path& path() const { return path_; }
  std::filesystem::path operator/(const std::filesystem::path& name) const { return path_ / name; }

 private:
  std::filesystem::path path_;
};

Tensor random_tensor(const Shape& shape, uint64_t seed, float low = -1, float high = 1);

// |got - expected| / |expected| in the L2 norm; infinite if the shapes differ or a value is NaN.
double relative_error(const Tensor& got, const Tensor& expected);

// Expects `action` to throw a user's Error whose message holds every one of `words`.
void expect_error(const std::function<void()>& action, std::initializer_list<std::string_view> words);

}  // namespace ortrain::testing
