// The tags by which a TIFF lies on a map.
#pragma once

#include "data/formats/tiff_file.h"
#include "data/raster/place.h"

namespace ortrain::data {

// Of the current directory. Without such tags its frame is none.
WorldPlace read_geo_tags(const TiffFile& tiff);
std::optional<float> read_no_data(const TiffFile& tiff);
// The source's tags, laid over the result's pixels.
void write_geo_tags(const TiffFile& tiff, const WorldPlace& place);
void write_no_data(const TiffFile& tiff, float value);

}  // namespace ortrain::data
