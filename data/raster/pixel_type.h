// How a file's pixels reach a program that reads it plainly.
#pragma once

#include <array>
#include <string_view>

#include "data/raster/raster.h"

namespace ortrain::data {

struct PixelType {
  Coding::Type type = Coding::Type::u8;
  float full_scale = 255;
  int64_t channels = 1;

  bool operator==(const PixelType&) const = default;
};

// As NumPy has them, for each Coding::Type.
inline constexpr std::array<std::string_view, 4> kPixelTypeNames = {"float32", "uint8", "uint16", "int16"};
inline std::string_view name_of(Coding::Type type) { return kPixelTypeNames[static_cast<size_t>(type)]; }

}  // namespace ortrain::data
