// Results written by region, into files that appear whole or not at all.
#pragma once

#include <filesystem>

#include "data/cases/class_map.h"

namespace ortrain::data {

// Takes each element once, in any order and from several threads. Memory stays bounded whatever the size.
class Writer {
 public:
  virtual ~Writer() = default;
  // Regions for image files must hold all channels.
  virtual void write(const Region& region, const float* elements) = 0;
  // Gives the file its name, and may return warnings. A writer that is dropped before this leaves nothing behind.
  virtual std::vector<std::string> finish() = 0;
};

// A float32 .npy file in the model's own layout. `shape` and the regions are channels-last; see Layout::permutation.
std::unique_ptr<Writer> create_npy(const std::filesystem::path& path, const Shape& shape,
                                   const std::vector<int>& permutation = {});

enum class Rendering { mask, probabilities, values };

struct OutputOptions {
  Rendering rendering = Rendering::mask;
  bool logits = true;  // False if the model ends in a Sigmoid or a Softmax.
  float threshold = 0.5;
  std::optional<ClassMap> class_map;
  std::shared_ptr<const WorldPlace> placement;  // Of the result's pixels; see OutputOptions::like().
  bool independent = false;                     // Each channel is a label of its own, and a mask has them all.
  // The values that are black and white in a picture. With them, every format gets integers.
  std::optional<std::pair<float, float>> value_range;
  bool may_clamp = false;  // Without one, 0 and 1 are known to be black and white all the same.
  bool deep = false;       // Those integers have 16 bits, where the format can.
  bool is_colour = false;  // Three channels of values are red, green and blue.
  bool has_gaps = false;   // NaN marks the pixels that are no-data.
  int64_t frames = 1;      // The pages are so many volumes, one after another in time.

  // For a result of `source` whose pixels are `factors` times as large: in its place and of its kind.
  OutputOptions like(const Image& source, const std::vector<double>& factors) const;
};

// The class that a pixel of a model's output stands for. Of independent labels it is the likeliest from 1, or 0.
class Classifier {
 public:
  Classifier(int64_t channels, const OutputOptions& options);
  int64_t classes() const { return independent_ ? channels_ + 1 : channels_; }
  bool is_set(float value) const { return value > boundary_; }
  int operator()(const float* pixel) const;

 private:
  int64_t channels_;
  bool independent_;
  float boundary_;
};

// A pixel with values from 0 to 1 as it is shown: its first channel in grey, or its first three in colour.
Colour shown_colour(std::span<const float> pixel);
// The same under the colour of a class. The background stays clear.
Colour tinted(Colour colour, int index);

// Whether create_image() knows the extension: .png, .jpg, .tif, .ome.tif, .ome.zarr, .nii or .nii.gz.
bool is_image_name(const std::filesystem::path& path);
// What suits an output made from `input`: the input's own kind for TIFF, Zarr and NIfTI, else ".png", or ".tif" for
// numbers.
std::string output_extension(const std::filesystem::path& input, const Shape& shape, Rendering rendering);

// A model's output of [H, W, C], or of [D, H, W, C] for a volume or a stack, in the format that the extension names.
// Numbers are float32 where the format has that. In PNG and JPEG they are integers, and finishing throws an Error if
// that has clamped the picture and no value_range asked for it.
std::unique_ptr<Writer> create_image(const std::filesystem::path& path, const Shape& shape,
                                     const OutputOptions& options);

// The predicted classes in colour over `image`, which has values from 0 to 1 and the extent of `shape`.
std::unique_ptr<Writer> create_overlay(const std::filesystem::path& path, const Shape& shape, const Raster& image,
                                       const OutputOptions& options);

// Takes the result of `source`, of `shape`, and hands it to `writer` as the source's file would have it: with NaN where
// that is no-data, and with its axes in the file's order, which makes it of shape_in_file().
std::shared_ptr<Writer> over_source(std::shared_ptr<Writer> writer, const Image& source, const Shape& shape);
Shape shape_in_file(const Image& source, const Shape& shape);
Raster as_in_file(const Image& source, const Raster& image);

// Writes all of `raster` and finishes.
std::vector<std::string> write_all(const Raster& raster, Writer& writer);

// Passes on to `writer` the part of `region` that lies in `kept`, with the corner of `kept` as the origin: for cropping
// padding away. With `drop_first_axis`, `kept` is one sample of a batch and the writer's shape has no batch axis.
void write_part(Writer& writer, const Region& kept, const Region& region, const float* elements,
                bool drop_first_axis = false);

}  // namespace ortrain::data
