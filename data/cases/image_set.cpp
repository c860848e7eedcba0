#include "data/cases/image_set.h"

#include <algorithm>
#include <numeric>

#include "data/formats/readers.h"
#include "runtime/error.h"
#include "runtime/words.h"

namespace ortrain::data {
namespace {

namespace fs = std::filesystem;

constexpr int kPictureRank = 4;
constexpr int kVolumeRank = 5;

constexpr int64_t kMostItems = 1 << 24;

// Adds the batch and channel axes that a tensor was saved without.
Raster with_all_axes(const Image& tensor, const Layout& layout) {
  Raster result = tensor.stored;
  const Shape& shape = tensor.stored.shape();
  const int missing = layout.rank - static_cast<int>(shape.size());
  const int channel_axis = layout.permutation.empty() ? layout.rank - 1 : layout.permutation.back();
  if (missing == 0) return result;
  if (element_count(shape) == 1) return constant(Shape(layout.rank, 1), result.read().floats().front());
  if (missing == 1 && channel_axis > 0) {
    if (shape[channel_axis - 1] == layout.channels) return with_axis(result, 0);
    // One picture with its channels last is far likelier than samples that are one pixel wide.
    if (layout.rank > 3 && channel_axis == 1 && shape.back() == layout.channels) {
      fail(
          "'{}' has shape {}, as if its channels came last, but the model's layout has them first. Move that axis to "
          "the front.",
          tensor.name, to_string(shape));
    }
    return with_axis(result, channel_axis);
  }
  if (missing == 2) return with_axis(with_axis(result, 0), channel_axis);
  fail(
      "'{}' has shape {}, but the model needs {} axes. Store it in the model's own layout, with samples along the "
      "first axis.",
      tensor.name, to_string(shape), layout.rank);
}

Raster with_bands(const Raster& pixels, const Layout& layout, const std::string& name) {
  if (layout.bands.empty()) return pixels;
  if (const int64_t last = std::ranges::max(layout.bands); last >= pixels.channels())
    fail("--bands asks for band {}, but '{}' has {}. They count from 1.", last + 1, name, pixels.channels());
  return channels_of(pixels, layout.bands);
}

// The channels that a file is expected to have.
int64_t channels_in_file(const Layout& layout) {
  return layout.bands.empty() ? layout.channels : std::ranges::max(layout.bands) + 1;
}

void require_few(int64_t items, const std::string& name) {
  if (items > kMostItems) fail("'{}' holds {} samples, and the limit is 2^24. Cut it into several files.", name, items);
}

ImageSet tensor_items(const fs::path& file, const std::string& series, Image tensor, const Layout& layout) {
  tensor.stored = transposed(with_all_axes(tensor, layout), layout.permutation);
  if (!layout.has_prepared_tensors) tensor.stored = with_bands(tensor.stored, layout, tensor.name);
  if (layout.rank == 0)
    return {{.file = file, .open = [tensor] { return tensor; }, .is_tensor = true, .series = series}};
  ImageSet items;
  const auto all = std::make_shared<const Image>(std::move(tensor));
  const Shape& shape = all->stored.shape();
  require_few(shape.front(), all->name);
  for (int64_t page = 0, pages = shape.front(); page < pages; ++page) {
    const auto open = [=] {
      Image image = *all;
      image.stored = slice(image.stored, page);
      if (pages > 1) image.name += text(" (sample {})", page + 1);
      return image;
    };
    items.push_back({file, page, pages, Shape(shape.begin() + 1, shape.end()), open, true, series});
  }
  return items;
}

// The pictures or the volumes of a stack.
class Pages {
 public:
  Pages(Stack stack, Layout layout) : stack_(std::move(stack)), layout_(std::move(layout)) {
    const Shape& shape = stack_.shape;
    if (takes_volumes() && layout_.axes != AxisOrder::tyx && shape[kDepth] == 1 && shape[kTime] > 1) {
      fail(
          "'{}' has {} points in time and no depth, and the model takes volumes. To take time for depth, give --axes "
          "tyx.",
          stack_.image.name, shape[kTime]);
    }
    require_few(count(), stack_.image.name);
  }

  int64_t frames() const { return takes_time() ? 1 : stack_.shape[kTime]; }
  int64_t count() const { return frames() * (takes_volumes() ? 1 : stack_.shape[kDepth]); }
  const Stack& stack() const { return stack_; }

  Image open(int64_t page) const {
    Image image = stack_.image;
    if (count() > 1) image.name += text(" (page {})", page + 1);
    WorldPlace place = image.placement ? *image.placement : WorldPlace{};
    if (takes_volumes()) {
      image.stored = takes_time() ? slice(stack_.pixels(), 0, kDepth) : slice(stack_.pixels(), page);
    } else {
      image.stored = slice(slice(stack_.pixels(), page / stack_.shape[kDepth]), page % stack_.shape[kDepth]);
      place = place.slice(page % stack_.shape[kDepth]);
    }
    if (layout_.axes == AxisOrder::xyz) {
      image.stored = transposed(image.stored, takes_volumes() ? std::vector{2, 1, 0, 3} : std::vector{1, 0, 2});
      place.reversed = true;
    }
    if (!layout_.bands.empty()) {
      if (!image.palette.empty()) image = {.name = image.name, .stored = values_of(image)};
      image.stored = with_bands(image.stored, layout_, image.name);
      image.is_measurement = true;
    }
    image.placement = std::make_shared<WorldPlace>(std::move(place));
    return image;
  }

 private:
  bool takes_volumes() const { return layout_.rank == kVolumeRank; }
  bool takes_time() const { return takes_volumes() && layout_.axes == AxisOrder::tyx && stack_.shape[kDepth] == 1; }

  Stack stack_;
  Layout layout_;
};

std::vector<Stack> stacks_in(const fs::path& file, const Layout& layout, int64_t channels,
                             const std::shared_ptr<Cache>& cache) {
  std::vector<Stack> stacks = read_stacks(file, {channels, layout.rank == kVolumeRank, cache, layout.ignores_metadata});
  for (Stack& stack : stacks) {
    stack.image.name = file.string();
    if (!layout.ignores_metadata) continue;
    stack.image.is_measurement = false;
    stack.image.no_data.reset();
  }
  return stacks;
}

Stack joined(std::vector<Stack> channels) {
  Stack all = channels.front();
  all.decoded_bytes = all.block_bytes = 0;
  for (Stack& channel : channels) {
    const Image& image = channel.image;
    if (!lay_over(channel, all) || channel.shape != all.shape || image.full_scale != all.image.full_scale) {
      fail("'{}' and '{}' are channels of one image, but differ in size, place or type. Save them alike.", image.name,
           all.image.name);
    }
    all.image.integers &= image.integers;
    all.image.lossy |= image.lossy;
    all.decoded_bytes += channel.decoded_bytes;
    all.block_bytes += channel.block_bytes;
  }
  all.image.is_measurement = true;
  all.image.palette.clear();
  all.shape[kChannels] *= std::ssize(channels);
  all.pixels = [channels = std::move(channels)] {
    std::vector<Raster> parts;
    for (const Stack& channel : channels) parts.push_back(channel.pixels());
    return joined_channels(std::move(parts));
  };
  return all;
}

}  // namespace

AxisOrder parse_axis_order(std::string_view name) {
  if (name.empty() || name == "zyx" || name == "yx") return AxisOrder::zyx;
  if (name == "xyz" || name == "xy") return AxisOrder::xyz;
  if (name == "tyx") return AxisOrder::tyx;
  fail("--axes takes zyx, as nnU-Net has volumes, xyz, as MONAI has, or tyx; and not '{}'.", name);
}

std::vector<int64_t> parse_bands(std::string_view list) {
  std::vector<int64_t> bands;
  for (const std::string& entry : split_at(',', list)) {
    const size_t dash = entry.find('-');
    const int first = to_number<uint16_t>(entry.substr(0, dash)).value_or(0);
    const int last = dash == std::string::npos ? first : to_number<uint16_t>(entry.substr(dash + 1)).value_or(0);
    if (first < 1 || last < first) fail("--bands counts from 1, as in 4,3,2 or 1-3, and cannot take '{}'.", entry);
    for (int band = first; band <= last; ++band) bands.push_back(band - 1);
  }
  return bands;
}

std::string Item::stem() const {
  return pages == 1 ? series : text("{}_{:0{}}", series, page, std::max<size_t>(3, std::to_string(pages - 1).size()));
}

bool lay_over(Stack& moved, const Stack& fixed) {
  using Frame = WorldPlace::Frame;
  const WorldPlace* from = moved.image.placement.get();
  const WorldPlace* to = fixed.image.placement.get();
  if (from == nullptr || to == nullptr || from->frame != to->frame ||
      (to->frame != Frame::patient && to->frame != Frame::map))
    return true;
  if (from->reference_system != 0 && to->reference_system != 0 && from->reference_system != to->reference_system)
    return false;
  const auto extent = [](const Stack& stack) { return Shape(stack.shape.begin() + kDepth, stack.shape.end() - 1); };
  const std::optional<Overlay> overlay = lay_over(*from, extent(moved), *to, extent(fixed));
  if (!overlay) return false;
  std::vector<int> permutation = {kTime};
  std::vector<int> flips;
  for (const int axis : overlay->permutation) permutation.push_back(kDepth + axis);
  for (const int axis : overlay->flips) flips.push_back(kDepth + axis);
  permutation.push_back(kChannels);
  moved.shape = permuted(moved.shape, permutation);
  moved.pixels = [=, pixels = std::move(moved.pixels)] { return reoriented(pixels(), permutation, flips); };
  return true;
}

Entries with_channels_joined(Entries entries, const Layout& layout, const std::shared_ptr<Cache>& cache) {
  // With --bands the files may be more than the model's channels.
  const int64_t channels = layout.bands.empty() ? layout.channels : 0;
  if (entries.empty() || entries.front().files.size() > 1) return entries;
  if (stem_of(entries.front().name).ends_with("_0000")) {
    const std::vector<Stack> first = stacks_in(entries.front().files.front(), layout, 1, cache);
    if (first.size() == 1 && !first.front().image.is_tensor && first.front().shape.back() == 1)
      return join_channels(std::move(entries), channels);
  }
  return entries;
}

std::vector<Stack> stacks_of(const Entry& entry, const Layout& layout, const std::shared_ptr<Cache>& cache) {
  if (entry.files.size() == 1) return stacks_in(entry.files.front(), layout, channels_in_file(layout), cache);
  std::vector<Stack> channels;
  for (const fs::path& file : entry.files) {
    channels.push_back(stacks_in(file, layout, 1, cache).front());
    if (channels.back().image.is_tensor)
      fail("'{}' is an array among the channels of an image. Save it as they are.", file.string());
  }
  return {joined(std::move(channels))};
}

ImageSet items_of(const Entry& entry, std::vector<Stack> stacks, const Layout& layout) {
  const fs::path& file = entry.files.front();
  const std::string name = (entry.name.parent_path() / stem_of(entry.name)).string();
  if (stacks.front().image.is_tensor) return tensor_items(file, name, stacks.front().image, layout);
  if (layout.rank != kPictureRank && layout.rank != kVolumeRank) {
    fail("'{}' is an image, but the model works with tensors of {} axes here. Give a .npy file in the model's layout.",
         file.string(), layout.rank);
  }
  ImageSet items;
  for (size_t number = 0; number < stacks.size(); ++number) {
    const auto pages = std::make_shared<const Pages>(std::move(stacks[number]), layout);
    const int64_t count = pages->count();
    Item item{.file = file,
              .pages = count,
              .shape = pages->open(0).stored.shape(),
              .series = stacks.size() == 1 ? name : text("{}_s{}", name, number),
              .frames = pages->frames(),
              .decoded_bytes = pages->stack().decoded_bytes / count,
              .block_bytes = pages->stack().block_bytes};
    for (; item.page < count; ++item.page) {
      item.open = [pages, page = item.page] { return pages->open(page); };
      items.push_back(item);
    }
  }
  return items;
}

ImageSet open_all_images(const Files& paths, const Layout& layout, std::shared_ptr<Cache> cache) {
  if (!cache) cache = std::make_shared<Cache>(Opening::kMostBytes);
  ImageSet items;
  for (auto path = paths.begin(); path != paths.end();) {
    Entries entries = entries_at(*path);
    // Files that are named one by one may be each other's channels.
    for (const bool is_file = !is_folder_of_images(*path++);
         is_file && path != paths.end() && !is_folder_of_images(*path);)
      entries.push_back(entries_at(*path++).front());
    for (const Entry& entry : with_channels_joined(std::move(entries), layout, cache))
      std::ranges::move(items_of(entry, stacks_of(entry, layout, cache), layout), std::back_inserter(items));
  }
  return items;
}

ImageSet open_images(const fs::path& path, const Layout& layout, std::shared_ptr<Cache> cache) {
  return open_all_images({path}, layout, std::move(cache));
}

ImageSet images_of(Tensor tensor, const Layout& layout, const std::string& name) {
  if (tensor.size() == 0) fail("'{}' is empty. Give at least one sample.", name);
  const bool integers = tensor.dtype() == DType::i64;
  return tensor_items({}, "sample",
                      {.name = name, .stored = Raster(std::move(tensor)), .integers = integers, .is_tensor = true},
                      layout);
}

Raster open_npy(const fs::path& path) { return read_npy(path).stored; }

}  // namespace ortrain::data
