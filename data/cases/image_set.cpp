#include "data/cases/image_set.h"

#include <algorithm>
#include <mutex>

#include "data/formats/readers.h"
#include "runtime/error.h"
#include "runtime/words.h"

namespace ortrain::data {
namespace {

namespace fs = std::filesystem;

constexpr int kPictureRank = 4;
constexpr int kVolumeRank = 5;

bool has_extension(const fs::path& file, std::initializer_list<std::string_view> extensions) {
  const std::string name = lower_case(file.filename().string());
  return std::ranges::any_of(extensions, [&](std::string_view extension) { return name.ends_with(extension); });
}

// A file that is named as an image counts even if it is none, so that it is reported and not passed over.
bool is_image_file(const fs::path& file) {
  if (file.filename().string().starts_with('.') || has_extension(file, {".ovr", ".msk", ".bak", ".tmp", "~"}))
    return false;
  std::error_code error;
  if (fs::is_directory(file, error)) return false;
  if (has_extension(file, {".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".gif", ".npy", ".nii", ".nii.gz", ".webp",
                           ".heic", ".avif", ".jp2", ".dcm"})) {
    return true;
  }
  return fs::is_regular_file(file, error) && format_of(file) != Format::unknown;
}

// Adds the batch and channel axes that a tensor was saved without.
Raster with_all_axes(const Image& tensor, const Layout& layout) {
  Raster result = tensor.stored;
  const Shape& shape = tensor.stored.shape();
  const int missing = layout.rank - static_cast<int>(shape.size());
  const int channel_axis = layout.permutation.empty() ? layout.rank - 1 : layout.permutation.back();
  if (missing == 0) return result;
  if (element_count(shape) == 1) return constant(Shape(layout.rank, 1), result.read().floats().front());
  if (missing == 1 && channel_axis > 0) {
    return with_axis(result, shape[channel_axis - 1] == layout.channels ? 0 : channel_axis);
  }
  if (missing == 2) return with_axis(with_axis(result, 0), channel_axis);
  fail(
      "'{}' has shape {}, but the model needs {} axes. Store it in the model's own layout, with samples along the "
      "first axis.",
      tensor.name, to_string(shape), layout.rank);
}

ImageSet tensor_items(const fs::path& file, Image tensor, const Layout& layout) {
  tensor.stored = transposed(with_all_axes(tensor, layout), layout.permutation);
  if (layout.rank == 0) return {{.file = file, .open = [tensor] { return tensor; }, .is_tensor = true}};
  ImageSet items;
  const auto all = std::make_shared<const Image>(std::move(tensor));
  const Shape& shape = all->stored.shape();
  for (int64_t page = 0, pages = shape.front(); page < pages; ++page) {
    const auto open = [=] {
      Image image = *all;
      image.stored = slice(image.stored, page);
      if (pages > 1) image.name += text(" (sample {})", page + 1);
      return image;
    };
    items.push_back({file, page, pages, Shape(shape.begin() + 1, shape.end()), open, true});
  }
  return items;
}

ImageSet picture_items(const fs::path& file, const Layout& layout, Image (*read)(const fs::path&, const ReadOptions&)) {
  const auto open = [=](bool header_only) {
    Image image = read(file, {header_only, layout.channels});
    image.name = file.string();
    if (layout.rank == kVolumeRank) image.stored = with_axis(image.stored, 0);
    return image;
  };
  return {{.file = file, .shape = open(true).stored.shape(), .open = [open] { return open(false); }}};
}

ImageSet tiff_items(const fs::path& file, const Layout& layout) {
  const ReadOptions options{.channels = layout.channels};
  const std::vector<TiffPage> pages = tiff_pages(file, options);
  const int64_t count = std::ssize(pages);
  if (layout.rank == kVolumeRank) {
    Shape shape = pages.front().shape;
    shape.insert(shape.begin(), count);
    return {{.file = file, .shape = shape, .open = [=] {
               Image image = read_tiff(file, pages, options);
               image.name = file.string();
               return image;
             }}};
  }
  ImageSet items;
  for (int64_t index = 0; index < count; ++index) {
    items.push_back({file, index, count, pages[index].shape, [=, page = pages[index]] {
                       Image image = read_tiff(file, {page}, options);
                       image.name = count > 1 ? text("{} (page {})", file.string(), index + 1) : file.string();
                       image.stored = slice(image.stored, 0);
                       return image;
                     }});
  }
  return items;
}

// A compressed volume is inflated once for all its slices: it is shared while any is in use, and between slices that
// are opened one after another.
class SharedVolume {
 public:
  explicit SharedVolume(std::function<Image()> open) : open_(std::move(open)) {}

  Image slice_at(int64_t index) {
    const std::lock_guard lock(mutex_);
    std::shared_ptr<const Image> volume = in_use_.lock();
    if (!volume) in_use_ = volume = std::make_shared<const Image>(open_());
    const bool goes_on = index == last_ + 1 && index > 0 && index + 1 < volume->stored.shape().front();
    kept_ = goes_on ? volume : nullptr;
    last_ = index;
    Image image = *volume;
    const Raster part = slice(volume->stored, index);
    image.stored = Raster(part.shape(), [volume, part](const Region& region, float* to) { part.read(region, to); });
    image.name += text(" (slice {})", index + 1);
    image.placement =
        std::make_shared<WorldPlace>(WorldPlace{.nifti_header = volume->placement->nifti_header, .nifti_slice = index});
    return image;
  }

 private:
  std::function<Image()> open_;
  std::mutex mutex_;
  std::weak_ptr<const Image> in_use_;
  std::shared_ptr<const Image> kept_;
  int64_t last_ = -1;
};

ImageSet nifti_items(const fs::path& file, const Layout& layout) {
  const Shape shape = read_nifti(file, {.header_only = true}).stored.shape();
  const auto open = [file] {
    Image image = read_nifti(file, {});
    image.name = file.string();
    return image;
  };
  if (layout.rank == kVolumeRank) return {{.file = file, .shape = shape, .open = open}};
  ImageSet items;
  const auto volume = std::make_shared<SharedVolume>(open);
  for (int64_t z = 0; z < shape[0]; ++z) {
    items.push_back({file, z, shape[0], {shape[1], shape[2], shape[3]}, [volume, z] { return volume->slice_at(z); }});
  }
  return items;
}

ImageSet file_items(const fs::path& file, const Layout& layout) {
  const Format format = format_of(file);
  if (format == Format::npy) return tensor_items(file, read_npy(file), layout);
  if (format == Format::unknown) {
    fail("'{}' is {}. The formats are PNG, JPEG, TIFF, BMP, GIF, .npy and NIfTI-1: convert it to one of them.",
         file.string(),
         fs::file_size(file) == 0 ? "empty, and so no image" : "damaged, or not in a format that can be read");
  }
  if (layout.rank != kPictureRank && layout.rank != kVolumeRank) {
    fail("'{}' is an image, but the model works with tensors of {} axes here. Give a .npy file in the model's layout.",
         file.string(), layout.rank);
  }
  switch (format) {
    case Format::tiff:
      return tiff_items(file, layout);
    case Format::nifti:
      return nifti_items(file, layout);
    case Format::png:
      return picture_items(file, layout, read_png);
    case Format::jpeg:
      return picture_items(file, layout, read_jpeg);
    case Format::gif:
      return picture_items(file, layout, read_gif);
    default:
      return picture_items(file, layout, read_bmp);
  }
}

}  // namespace

std::string stem_of(const fs::path& file) {
  return (has_extension(file, {".nii.gz"}) ? file.stem() : file).stem().string();
}

std::string Item::stem() const {
  const std::string name = file.empty() ? "sample" : stem_of(file);
  return pages == 1 ? name : text("{}_{:0{}}", name, page, std::max<size_t>(3, std::to_string(pages - 1).size()));
}

std::vector<fs::path> list_image_files(const fs::path& folder) {
  std::error_code error;
  const fs::directory_iterator entries(folder, error);
  if (error) fail("cannot read the folder '{}': {}. Check the path.", folder.string(), error.message());
  std::vector<std::string> names;
  std::vector<std::string> subfolders;
  for (const fs::directory_entry& entry : entries) {
    const std::string name = entry.path().filename().string();
    if (is_image_file(entry.path())) names.push_back(name);
    if (entry.is_directory(error) && !name.starts_with('.')) subfolders.push_back(name);
  }
  if (names.empty()) {
    std::ranges::sort(subfolders);
    fail("there are no images in the folder '{}'. {}", folder.string(),
         subfolders.empty() ? "Give a folder of PNG, JPEG, TIFF, BMP, GIF, .npy or NIfTI files."
                            : text("Folders inside it are not searched: give one of them ({}).", listing(subfolders)));
  }
  std::ranges::sort(names, natural_less);
  std::vector<fs::path> files;
  for (const std::string& name : names) files.push_back(folder / name);
  return files;
}

ImageSet open_images(const fs::path& path, const Layout& layout) {
  std::error_code error;
  if (!fs::is_directory(path, error)) return file_items(path, layout);
  ImageSet items;
  for (const fs::path& file : list_image_files(path))
    std::ranges::move(file_items(file, layout), std::back_inserter(items));
  return items;
}

ImageSet images_of(Tensor tensor, const Layout& layout, const std::string& name) {
  if (tensor.size() == 0) fail("'{}' is empty. Give at least one sample.", name);
  const bool integers = tensor.dtype() == DType::i64;
  return tensor_items({}, {.name = name, .stored = Raster(std::move(tensor)), .integers = integers, .is_tensor = true},
                      layout);
}

Raster open_npy(const fs::path& path) { return read_npy(path).stored; }

}  // namespace ortrain::data
