// JPEG 2000, as the tiles of a slide hold it.
#pragma once

#include "data/formats/bytes.h"

namespace ortrain::data {

// Gives [rows, columns, samples] in numbers of `bytes`. The stream may have fewer rows and columns, and more samples.
Block decode_jpeg2000(const std::filesystem::path& path, std::string_view stream, const Shape& shape, int bytes,
                      bool is_ycbcr);

}  // namespace ortrain::data
