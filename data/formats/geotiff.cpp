#include "data/formats/geotiff.h"

#include <algorithm>
#include <cstring>

#include "runtime/error.h"
#include "runtime/words.h"

namespace ortrain::data {
namespace {

enum Tag : uint32_t {
  kPixelScale = 33550,
  kTiepoints = 33922,
  kTransformation = 34264,
  kKeys = 34735,
  kDoubleParameters = 34736,
  kTextParameters = 34737,
  kRationalPolynomials = 50844,
  kNoData = 42113
};
enum Key { kRasterType = 1025, kGeographicSystem = 2048, kProjectedSystem = 3072 };

constexpr int kPixelIsPoint = 2;
constexpr int kUserDefined = 32767;

TIFFDataType type_of(uint32_t tag) {
  return tag == kKeys ? TIFF_SHORT : tag == kTextParameters ? TIFF_ASCII : TIFF_DOUBLE;
}

std::string_view bytes_of(const WorldPlace& place, uint32_t tag) {
  const auto found = std::ranges::find(place.geo_tags, tag, &WorldPlace::GeoTag::tag);
  return found == place.geo_tags.end() ? std::string_view() : found->bytes;
}

std::vector<double> doubles_in(std::string_view bytes) {
  std::vector<double> numbers(bytes.size() / sizeof(double));
  bytes.copy(reinterpret_cast<char*>(numbers.data()), numbers.size() * sizeof(double));
  return numbers;
}

// After a header, each key is four shorts with its value last. Zero if it is absent.
int key_of(const WorldPlace& place, Key key) {
  const std::string_view keys = bytes_of(place, kKeys);
  for (size_t at = 8; at + 8 <= keys.size(); at += 8) {
    if (number_at(keys, at, 2) == key && number_at(keys, at + 2, 2) == 0)
      return static_cast<int>(number_at(keys, at + 6, 2));
  }
  return 0;
}

// Where the tags count the first pixel's centre to be.
double first_centre(const WorldPlace& place) { return key_of(place, kRasterType) == kPixelIsPoint ? 0 : 0.5; }

void regrid(uint32_t tag, std::vector<double>& numbers, const Grid& grid, double centre) {
  for (size_t axis = 0; axis < 2; ++axis) {
    const double scale = grid.scale[axis];
    const double offset = grid.shift[axis] + centre * (1 - scale);
    if (tag == kPixelScale && axis < numbers.size()) numbers[axis] *= scale;
    for (size_t at = axis; tag == kTiepoints && at < numbers.size(); at += 6)
      numbers[at] = (numbers[at] - offset) / scale;
    for (size_t row = 0; tag == kTransformation && numbers.size() == 16 && row < 12; row += 4) {
      numbers[row + 3] += numbers[row + axis] * offset;
      numbers[row + axis] *= scale;
    }
    if (tag == kRationalPolynomials && numbers.size() > 8) {
      // The offsets of the line and the sample, and five further on their scales.
      numbers[3 - axis] = (numbers[3 - axis] - grid.shift[axis]) / scale;
      numbers[8 - axis] /= scale;
    }
  }
}

}  // namespace

WorldPlace read_geo_tags(const TiffFile& tiff) {
  WorldPlace place;
  for (const uint32_t tag :
       {kPixelScale, kTiepoints, kTransformation, kKeys, kDoubleParameters, kTextParameters, kRationalPolynomials}) {
    if (const std::string_view bytes = tiff.other_field(tag, type_of(tag)).first; !bytes.empty())
      place.geo_tags.push_back({tag, std::string(bytes)});
  }
  const std::vector<double> scale = doubles_in(bytes_of(place, kPixelScale));
  const std::vector<double> tie = doubles_in(bytes_of(place, kTiepoints));
  const std::vector<double> matrix = doubles_in(bytes_of(place, kTransformation));
  Affine affine;
  if (matrix.size() == 16) {
    affine = {{{{matrix[0], matrix[4], 0}, {matrix[1], matrix[5], 0}, {0, 0, 1}}}, {matrix[3], matrix[7], 0}};
  } else if (scale.size() >= 2 && tie.size() == 6) {
    affine = {{{{scale[0], 0, 0}, {0, -scale[1], 0}, {0, 0, 1}}},
              {tie[3] - tie[0] * scale[0], tie[4] + tie[1] * scale[1], 0}};
  } else {
    return place;
  }
  place.frame = WorldPlace::Frame::map;
  place.file_affine = Grid{.shift = {first_centre(place), first_centre(place), 0}}.within(affine);
  const int projected = key_of(place, kProjectedSystem);
  const int system = projected != 0 ? projected : key_of(place, kGeographicSystem);
  place.reference_system = system == kUserDefined ? 0 : system;
  return place;
}

std::optional<float> read_no_data(const TiffFile& tiff) {
  const std::string_view bytes = tiff.other_field(kNoData, TIFF_ASCII).first;
  const std::vector<std::string> words = split_at(',', bytes.substr(0, bytes.find('\0')));
  const std::optional<double> value = words.empty() ? std::nullopt : to_number<double>(words.front());
  return value ? std::optional(static_cast<float>(*value)) : std::nullopt;
}

void write_geo_tags(const TiffFile& tiff, const WorldPlace& place) {
  for (auto [tag, bytes] : place.geo_tags) {
    if (type_of(tag) == TIFF_DOUBLE) {
      std::vector<double> numbers = doubles_in(bytes);
      regrid(tag, numbers, place.grid, first_centre(place));
      std::memcpy(bytes.data(), numbers.data(), numbers.size() * sizeof(double));
    }
    tiff.set_other_field(tag, type_of(tag), bytes);
  }
}

void write_no_data(const TiffFile& tiff, float value) {
  tiff.set_other_field(kNoData, TIFF_ASCII, text("{}", value) + '\0');
}

}  // namespace ortrain::data
