// The images that a path stands for.
#pragma once

#include "data/cases/listing.h"
#include "data/raster/image.h"

namespace ortrain::data {

class Cache;
struct Stack;

// The order in which a model takes the axes of a file. With tyx its time is the depth.
enum class AxisOrder { zyx, xyz, tyx };
AxisOrder parse_axis_order(std::string_view name);
// The value of --bands, which counts from 1: "4,3,2", "1-3,8". The result counts from 0.
std::vector<int64_t> parse_bands(std::string_view list);

// What a model takes or gives. It decides whether pages are samples or a volume, and how a file's axes are read.
struct Layout {
  int rank = 4;  // With the batch and channel axes.
  // Axis i of the channels-last tensor is axis `permutation[i]` of the model's own. Empty if they are the same.
  std::vector<int> permutation;
  int64_t channels = 0;  // 0 if unknown.
  AxisOrder axes = AxisOrder::zyx;
  std::vector<int64_t> bands;         // The file's channels that are read; empty for all.
  bool has_prepared_tensors = false;  // Whose bands are chosen already.
  // A TIFF is a run of pictures, of which only ImageJ's channels are joined. Nothing is no-data or a measurement.
  bool ignores_metadata = false;
};

struct Item {
  std::filesystem::path file;  // Empty for a tensor in memory. Of channels in files of their own, the first.
  int64_t page = 0;            // Which of the samples of its series, and how many that has.
  int64_t pages = 1;
  Shape shape;  // Of Image::stored.
  // Reads nothing. The image holds what it decodes for as long as it lives. Safe from any thread.
  std::function<Image()> open;
  bool is_tensor = false;
  std::string series;         // The file's name below its folder, without extension, and numbered if it holds several.
  int64_t frames = 1;         // The series' points in time, among which its pages are shared out.
  int64_t decoded_bytes = 0;  // Its share of what a cache would hold of the file.
  int64_t block_bytes = 0;    // The most that one open image holds.

  Shape extent() const { return shape.empty() ? shape : Shape(shape.begin(), shape.end() - 1); }
  // The series, with the page if it has several: "scan", "stack_007".
  std::string stem() const;
};

using ImageSet = std::vector<Item>;

// The samples of folders and files, in the order given. Reads headers only, and never gives an empty set. Without a
// cache they share a small one.
ImageSet open_images(const std::filesystem::path& path, const Layout& layout, std::shared_ptr<Cache> cache = {});
ImageSet open_all_images(const Files& paths, const Layout& layout, std::shared_ptr<Cache> cache = {});
// The samples of a tensor in the model's own layout, under the rules for a .npy file.
ImageSet images_of(Tensor tensor, const Layout& layout, const std::string& name = "array");

// The steps of open_images().
Entries with_channels_joined(Entries entries, const Layout& layout, const std::shared_ptr<Cache>& cache);
std::vector<Stack> stacks_of(const Entry& entry, const Layout& layout, const std::shared_ptr<Cache>& cache);
ImageSet items_of(const Entry& entry, std::vector<Stack> stacks, const Layout& layout);
// Turns and mirrors a stack so that it lies over another, if both say where they are. False if it lies elsewhere.
bool lay_over(Stack& moved, const Stack& fixed);

// A whole .npy file as it is, of any rank.
Raster open_npy(const std::filesystem::path& path);

}  // namespace ortrain::data
