// Where an image lies in the world, on the slide or in the patient.
#pragma once

#include <array>
#include <optional>
#include <string>

#include "runtime/shape.h"

namespace ortrain::data {

using Triple = std::array<double, 3>;  // Along x, y and z.

// From a pixel's column, row and slice to the place of its centre.
struct Affine {
  std::array<Triple, 3> steps = {{{1, 0, 0}, {0, 1, 0}, {0, 0, 1}}};  // What one more column, row and slice add.
  Triple origin{};

  Triple operator()(const Triple& index) const;
  Triple spacing() const;
};

// A grid of pixels that is laid over another: its index i is `scale * i + shift` there.
struct Grid {
  Triple scale = {1, 1, 1};
  Triple shift{};

  Affine within(const Affine& other) const;
  bool operator==(const Grid&) const = default;
};

struct WorldPlace {
  // What the file states: nothing, the size of a pixel, or a position in a patient or on a map.
  enum class Frame { none, spacing, patient, map };
  struct GeoTag {
    uint32_t tag = 0;
    std::string bytes;
  };

  Frame frame = Frame::none;
  Affine file_affine;
  std::string unit;          // As OME-Zarr names it, such as "micrometer". Empty if the file has none.
  int reference_system = 0;  // Of a map: its EPSG code, if it has one.
  // All else that only the file's own format can say, for results in that format.
  std::vector<GeoTag> geo_tags;
  std::string nifti_header;  // As NIfTI-1 has it.

  Grid grid;              // Of this image, over the file's pixels.
  bool reversed = false;  // The image's axes are x, y, z, where the file's are z, y, x.

  Affine affine() const { return grid.within(file_affine); }
  // A pixel's size along each of the image's `axes` spatial axes; empty if the file does not say.
  std::vector<double> spacing(size_t axes) const;
  // The place of one slice; and of an image with the same corner whose pixels are `factors` times as large.
  WorldPlace slice(int64_t index) const;
  WorldPlace coarser(const std::vector<double>& factors) const;
};

// How to turn and mirror the axes of an image so that it lies over another; see reoriented().
struct Overlay {
  std::vector<int> permutation;
  std::vector<int> flips;
};

// Absent if no such turn makes the two cover the same part of the world. Extents have three axes or the last two.
std::optional<Overlay> lay_over(const WorldPlace& moved, const Shape& moved_extent, const WorldPlace& fixed,
                                const Shape& fixed_extent);

}  // namespace ortrain::data
