// The images that a path stands for.
#pragma once

#include <filesystem>

#include "data/raster/image.h"

namespace ortrain::data {

// What a model takes or gives. It decides whether pages are samples or a volume, and how a tensor's axes are read.
struct Layout {
  int rank = 4;  // With the batch and channel axes.
  // Axis i of the channels-last tensor is axis `permutation[i]` of the model's own. Empty if they are the same.
  std::vector<int> permutation;
  int64_t channels = 0;  // 0 if unknown.
};

struct Item {
  std::filesystem::path file;  // Empty for a tensor in memory.
  int64_t page = 0;            // Which of the file's samples, and how many it has.
  int64_t pages = 1;
  Shape shape;  // Of Image::stored.
  // Decodes a PNG, JPEG, BMP or GIF, each time; the other formats are read by region later. Safe from any thread.
  std::function<Image()> open;
  bool is_tensor = false;

  Shape extent() const { return shape.empty() ? shape : Shape(shape.begin(), shape.end() - 1); }
  // The file's name without its extension, and with the page if it has several: "scan", "stack_007".
  std::string stem() const;
};

using ImageSet = std::vector<Item>;

// The name without its extension, of which .nii.gz is one.
std::string stem_of(const std::filesystem::path& file);

// The image files of a folder in natural order, without hidden files, annotations and other litter. Never empty.
std::vector<std::filesystem::path> list_image_files(const std::filesystem::path& folder);

// The samples of a folder or of one file. Reads headers only, and never gives an empty set.
ImageSet open_images(const std::filesystem::path& path, const Layout& layout);
// The samples of a tensor in the model's own layout, under the rules for a .npy file.
ImageSet images_of(Tensor tensor, const Layout& layout, const std::string& name = "array");

// A whole .npy file as it is, of any rank.
Raster open_npy(const std::filesystem::path& path);

}  // namespace ortrain::data
