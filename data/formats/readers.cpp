#include "data/formats/readers.h"

#include <algorithm>
#include <atomic>
#include <numeric>

#include "runtime/error.h"
#include "runtime/words.h"

namespace ortrain::data {
namespace {

namespace fs = std::filesystem;
using namespace std::string_view_literals;

constexpr int64_t kHeadBytes = 256;

// A path as formats are shown it.
struct Probe {
  const fs::path& path;
  std::string head;  // Empty for a folder.

  bool begins_with(std::initializer_list<std::string_view> magics) const {
    return std::ranges::any_of(magics, [&](std::string_view magic) { return head.starts_with(magic); });
  }
  bool has_at(size_t offset, std::string_view magic) const {
    return offset <= head.size() && std::string_view(head).substr(offset).starts_with(magic);
  }
  bool holds(std::initializer_list<const char*> names) const {
    std::error_code absent;
    return head.empty() &&
           std::ranges::any_of(names, [&](const char* name) { return fs::exists(path / name, absent); });
  }
};

struct Format {
  std::string_view name;
  std::string_view extensions;
  bool (*recognises)(const Probe&);  // Null if only its extensions tell.
  Reader* read;                      // Null if it is not read.
  std::string_view conversion;       // Then: how to get one that is.
};

std::vector<Stack> read_array(const fs::path& path, const ReadOptions& /*options*/) {
  const Image array = read_npy(path);
  return {{array, array.stored.shape(), [array] { return array.stored; }}};
}

constexpr std::string_view kWithItk =
    "Convert it to NIfTI with SimpleITK: sitk.WriteImage(sitk.ReadImage(file), 'image.nii.gz').";
constexpr std::string_view kWithBioFormats =
    "Convert it to OME-Zarr with bioformats2raw, or to OME-TIFF with bfconvert.";
constexpr std::string_view kWithMagick = "Convert it to PNG, as with ImageMagick's `magick mogrify -format png`.";

constexpr Format kFormats[] = {
    {"PNG", ".png", [](const Probe& file) { return file.begins_with({"\x89PNG"}); }, read_png},
    {"JPEG", ".jpg .jpeg", [](const Probe& file) { return file.begins_with({"\xff\xd8\xff"}); }, read_jpeg},
    {"JPEG 2000", ".jp2 .j2k",
     [](const Probe& file) { return file.begins_with({"\0\0\0\x0cjP  "sv, "\xff\x4f\xff\x51"}); }, read_jp2},
    // Some DICOM files begin as a TIFF does.
    {"DICOM", ".dcm .ima", [](const Probe& file) { return file.has_at(128, "DICM"); }, nullptr,
     "Convert the series to NIfTI with dcm2niix."},
    {"TIFF", ".ome.tif .ome.tiff .ome.btf .tif .tiff .btf .svs .stk",
     [](const Probe& file) { return file.begins_with({"II*\0"sv, "MM\0*"sv, "II+\0"sv, "MM\0+"sv}); }, read_tiff},
    // Text may begin with these two letters too, but not go on with the small size of a header.
    {"BMP", ".bmp",
     [](const Probe& file) {
       return file.begins_with({"BM"}) && file.head.size() >= 18 && number_at(file.head, 14, 4) <= 124;
     },
     read_bmp},
    {"GIF", ".gif", [](const Probe& file) { return file.begins_with({"GIF87a", "GIF89a"}); }, read_gif},
    {".npy", ".npy", [](const Probe& file) { return file.begins_with({"\x93NUMPY"}); }, read_array},
    {"NIfTI", ".nii.gz .nii", [](const Probe& file) { return !file.head.empty() && is_nifti(file.path); }, read_nifti},
    {"OME-Zarr", ".ome.zarr .zarr", [](const Probe& file) { return file.holds({"zarr.json", ".zgroup", ".zarray"}); },
     read_zarr},
    {"NRRD", ".nrrd .nhdr", [](const Probe& file) { return file.begins_with({"NRRD000"}); }, nullptr, kWithItk},
    {"MetaImage", ".mha .mhd", [](const Probe& file) { return file.begins_with({"ObjectType"}); }, nullptr, kWithItk},
    {"Analyze or ENVI", ".img", nullptr, nullptr, "Convert it to NIfTI with nibabel, or to TIFF with gdal_translate."},
    {"MGH", ".mgz .mgh", nullptr, nullptr, "Convert it to NIfTI with mri_convert."},
    {"MRC", ".mrc", nullptr, nullptr, "Convert it to TIFF with mrc2tif."},
    {"a microscope's own format", ".czi .nd2 .lif .oib .oir .vsi .mrxs .ims .dm3 .dm4", nullptr, nullptr,
     kWithBioFormats},
    {"HDF5 or netCDF", ".h5 .hdf5 .nc", nullptr, nullptr,
     "Save each of its images as a TIFF, with h5py and tifffile or with gdal_translate."},
    {"an archive of several arrays", ".npz", nullptr, nullptr,
     "Save the one that you mean: numpy.save('image.npy', numpy.load(file)[name])."},
    {"WebP", ".webp", [](const Probe& file) { return file.begins_with({"RIFF"}) && file.has_at(8, "WEBP"); }, nullptr,
     kWithMagick},
    {"HEIF, AVIF or JPEG XL", ".heic .avif .jxl", nullptr, nullptr, kWithMagick},
    {"Netpbm", ".pgm .ppm .pbm", nullptr, nullptr, kWithMagick},
    {"OpenEXR", ".exr", nullptr, nullptr, "Convert it to a TIFF of floats, as with oiiotool."},
};

// The format whose extension a name has, and that extension's length.
std::pair<const Format*, size_t> by_name(const fs::path& path) {
  const std::string name = lower_case(path.filename().string());
  for (const Format& format : kFormats) {
    for (const std::string& extension : split_at(' ', format.extensions)) {
      if (name.ends_with(extension)) return {&format, extension.size()};
    }
  }
  return {nullptr, 0};
}

const Format* by_content(const fs::path& path) {
  std::error_code error;
  const Probe probe{path, fs::is_directory(path, error) ? "" : InputFile(path).first_bytes(kHeadBytes)};
  const auto* found = std::ranges::find_if(
      kFormats, [&](const Format& format) { return format.recognises != nullptr && format.recognises(probe); });
  return found == std::end(kFormats) ? nullptr : found;
}

struct Unit {
  std::string_view name;
  std::string_view symbol;
  double millimetres;
  std::string_view others;
};

constexpr Unit kUnits[] = {{"angstrom", "Å", 1e-7, ""},
                           {"nanometer", "nm", 1e-6, ""},
                           {"micrometer", "µm", 1e-3, "um μm micron microns \\u00B5m \xb5m"},
                           {"millimeter", "mm", 1, ""},
                           {"centimeter", "cm", 10, ""},
                           {"inch", "in", 25.4, ""},
                           {"meter", "m", 1000, ""}};

Unit find_unit(std::string_view name) {
  for (const Unit& unit : kUnits) {
    if (name == unit.name || name == unit.symbol || std::ranges::count(split_at(' ', unit.others), name) > 0)
      return unit;
  }
  return {};
}

}  // namespace

std::string readable_formats() {
  std::vector<std::string> names;
  for (const Format& format : kFormats) {
    if (format.read != nullptr) names.emplace_back(format.name);
  }
  return listing(names, SIZE_MAX);
}

std::vector<Stack> read_stacks(const fs::path& path, const ReadOptions& options) {
  const Format* format = by_content(path);
  if (format != nullptr && format->read != nullptr) return format->read(path, options);
  if (format == nullptr) format = by_name(path).first;
  if (format != nullptr && format->read == nullptr)
    fail("'{}' is {}, which is not read. {}", path.string(), format->name, format->conversion);
  fail("'{}' is {}. The formats are {}: convert it to one of them.", path.string(),
       fs::is_empty(path) ? "empty, and so no image" : "damaged, or not in a format that can be read",
       readable_formats());
}

bool is_image(const fs::path& path) {
  std::error_code error;
  const bool is_folder = fs::is_directory(path, error);
  if (const Format* named = by_name(path).first; named != nullptr && (!is_folder || named->read == read_zarr))
    return true;
  return (is_folder || fs::is_regular_file(path, error)) && by_content(path) != nullptr;
}

std::string extension_of(const fs::path& path) {
  const std::string name = path.filename().string();
  const size_t length = by_name(path).second;
  return length == 0 ? path.extension().string() : name.substr(name.size() - length);
}

Stack stack_of(Image image, WholePicture picture, const ReadOptions& options) {
  // A crop takes one read, or a few if it is large. More than that means that the whole picture is being read.
  constexpr int kMostPartialReads = 4;
  const int64_t bytes = element_count(picture.shape) * picture.coding.bytes();
  const auto pixels = [=, picture = std::make_shared<const WholePicture>(std::move(picture)), cache = options.cache,
                       source = options.cache->new_source()] {
    const auto opening = std::make_shared<Opening>(cache, source);
    const auto reads = std::make_shared<std::atomic<int64_t>>(0);
    const Raster stored(picture->shape, picture->coding, [=](const Region& region, void* to) {
      const bool is_small = 2 * element_count(region) < element_count(picture->shape);
      if (picture->decode_part && is_small && ++*reads <= kMostPartialReads && !opening->is_cheap({}, bytes))
        return picture->decode_part(region, to);
      copy_box(region, opening->get({}, bytes, picture->decode)->data(), whole(picture->shape), to, region,
               picture->coding.bytes());
    });
    return with_axis(with_axis(upright(stored, picture->orientation), 0), 0);
  };
  return {std::move(image), pixels().shape(), pixels, bytes, bytes};
}

std::string unit_named(std::string_view name) { return std::string(find_unit(name).name); }
std::string symbol_of(std::string_view unit) { return std::string(find_unit(unit).symbol); }
double millimetres_in(std::string_view unit) { return find_unit(unit).millimetres; }

int exif_orientation(std::string_view exif) {
  constexpr uint64_t kOrientationTag = 0x112;
  constexpr uint64_t kLongType = 4;
  constexpr uint64_t kEntryBytes = 12;
  if (!exif.starts_with("II") && !exif.starts_with("MM")) return 1;
  const auto at = [&](uint64_t offset, int count) { return number_at(exif, offset, count, exif.front() == 'M'); };
  const uint64_t directory = at(4, 4);
  for (uint64_t index = 0; index < at(directory, 2); ++index) {
    const uint64_t entry = directory + 2 + index * kEntryBytes;
    if (at(entry, 2) != kOrientationTag) continue;
    const uint64_t value = at(entry + 8, at(entry + 2, 2) == kLongType ? 4 : 2);
    return value >= 1 && value <= 8 ? static_cast<int>(value) : 1;
  }
  return 1;
}

Raster upright(const Raster& stored, int orientation) {
  const int rows = static_cast<int>(stored.shape().size()) - 3;
  std::vector<int> permutation(stored.shape().size());
  std::iota(permutation.begin(), permutation.end(), 0);
  if (orientation >= 5 && orientation <= 8) {
    std::swap(permutation[rows], permutation[rows + 1]);
    orientation -= 4;
  }
  std::vector<int> flips;
  if (orientation == 2 || orientation == 3) flips.push_back(rows + 1);
  if (orientation == 3 || orientation == 4) flips.push_back(rows);
  return reoriented(stored, permutation, flips);
}

}  // namespace ortrain::data
