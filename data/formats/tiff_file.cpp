#include "data/formats/tiff_file.h"

#include <algorithm>
#include <cstdarg>
#include <cstdio>

#include "runtime/error.h"
#include "runtime/units.h"

namespace ortrain::data {
namespace {

struct GeoField {
  uint32_t tag;
  TIFFDataType type;
  const char* name;
};

constexpr GeoField kGeoFields[] = {{33550, TIFF_DOUBLE, "ModelPixelScale"},     {33922, TIFF_DOUBLE, "ModelTiepoint"},
                                   {34264, TIFF_DOUBLE, "ModelTransformation"}, {34735, TIFF_SHORT, "GeoKeyDirectory"},
                                   {34736, TIFF_DOUBLE, "GeoDoubleParams"},     {34737, TIFF_ASCII, "GeoAsciiParams"},
                                   {50844, TIFF_DOUBLE, "RPCCoefficient"}};

int on_error(TIFF*, void* problem, const char*, const char* format, va_list arguments) {
  char message[256];
  std::vsnprintf(message, sizeof message, format, arguments);
  if (auto& first = *static_cast<std::string*>(problem); first.empty()) first = message;
  return 1;
}

// Unknown tags and the like do no harm, but JPEG data that is cut short is only a warning too.
int on_warning(TIFF* tiff, void* problem, const char* module, const char* format, va_list arguments) {
  return module != nullptr && std::string_view(module) == "JPEGLib" ? on_error(tiff, problem, module, format, arguments)
                                                                    : 1;
}

using OpenOptions = std::unique_ptr<TIFFOpenOptions, void (*)(TIFFOpenOptions*)>;

OpenOptions reporting_to(std::string& problem) {
  OpenOptions options(TIFFOpenOptionsAlloc(), TIFFOpenOptionsFree);
  TIFFOpenOptionsSetErrorHandlerExtR(options.get(), on_error, &problem);
  TIFFOpenOptionsSetWarningHandlerExtR(options.get(), on_warning, &problem);
  TIFFOpenOptionsSetMaxSingleMemAlloc(options.get(), 4 * kGiB);
  return options;
}

// libtiff walks the chain of all directories to go to any but the first, which over a stack takes quadratic time. So it
// is shown a header that names the wanted directory as the first.
std::string header_leading_to(const InputFile& file, uint64_t directory) {
  if (directory == 0) return "";
  std::string header = file.first_bytes(8);
  const bool big_endian = header.starts_with('M');
  const int bytes = number_at(header, 2, 2, big_endian) == TIFF_VERSION_BIG ? 8 : 4;
  header.resize(bytes);
  for (int i = 0; i < bytes; ++i) header += static_cast<char>(directory >> 8 * (big_endian ? bytes - 1 - i : i));
  return header;
}

}  // namespace

tmsize_t TiffFile::View::read(thandle_t handle, void* bytes, tmsize_t count) {
  View& view = *static_cast<View*>(handle);
  if (view.position >= size(handle)) return 0;
  count = std::min(count, static_cast<tmsize_t>(size(handle) - view.position));
  try {
    view.file->read(static_cast<int64_t>(view.position), bytes, count);
  } catch (const Error&) {
    return -1;  // An exception may not pass through libtiff.
  }
  if (view.position < view.header.size()) view.header.copy(static_cast<char*>(bytes), count, view.position);
  view.position += count;
  return count;
}

toff_t TiffFile::View::seek(thandle_t handle, toff_t offset, int whence) {
  View& view = *static_cast<View*>(handle);
  if (whence == SEEK_CUR) offset += view.position;
  if (whence == SEEK_END) offset += size(handle);
  return view.position = offset;
}

TiffFile::TiffFile(const std::filesystem::path& path, const char* mode) {
  handle_.reset(TIFFOpenExt(path.c_str(), mode, reporting_to(problem_).get()));
}

TiffFile::TiffFile(const InputFile& file, uint64_t directory) : view_{&file, header_leading_to(file, directory)} {
  // Not mapped into memory, where every page that was read would count as the process's; offsets loaded on demand.
  constexpr const char* kMode = "rmO";
  const auto never_write = [](thandle_t, void*, tmsize_t) -> tmsize_t { return -1; };
  const auto leave_open = [](thandle_t) { return 0; };
  handle_.reset(TIFFClientOpenExt("TIFF", kMode, &view_, View::read, never_write, View::seek, leave_open, View::size,
                                  nullptr, nullptr, reporting_to(problem_).get()));
}

std::vector<WorldPlace::GeoTag> TiffFile::geo_tags() const {
  std::vector<WorldPlace::GeoTag> tags;
  for (const GeoField& geo : kGeoFields) {
    // libtiff makes up a field with a 32-bit count for each unknown tag that it meets.
    const TIFFField* found = TIFFFindField(get(), geo.tag, geo.type);
    if (found == nullptr || TIFFFieldPassCount(found) == 0 || TIFFFieldReadCount(found) != TIFF_VARIABLE2) continue;
    uint32_t count = 0;
    const char* values = nullptr;
    if (TIFFGetField(get(), geo.tag, &count, &values) == 1 && values != nullptr) {
      tags.push_back({geo.tag, std::string(values, size_t{count} * TIFFDataWidth(geo.type))});
    }
  }
  return tags;
}

void TiffFile::set_geo_tags(const std::vector<WorldPlace::GeoTag>& tags) const {
  for (const auto& [tag, bytes] : tags) {
    const GeoField& geo = *std::ranges::find(kGeoFields, tag, &GeoField::tag);
    const TIFFFieldInfo info{
        tag, TIFF_VARIABLE2, TIFF_VARIABLE2, geo.type, FIELD_CUSTOM, 1, 1, const_cast<char*>(geo.name)};
    TIFFMergeFieldInfo(get(), &info, 1);
    TIFFSetField(get(), tag, static_cast<uint32_t>(bytes.size() / TIFFDataWidth(geo.type)), bytes.data());
  }
}

}  // namespace ortrain::data
