#include "data/formats/tiff_file.h"

#include <algorithm>
#include <cstdarg>
#include <cstdio>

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

}  // namespace

TiffFile::TiffFile(const std::filesystem::path& path, const char* mode) {
  const std::unique_ptr<TIFFOpenOptions, void (*)(TIFFOpenOptions*)> options(TIFFOpenOptionsAlloc(),
                                                                             TIFFOpenOptionsFree);
  TIFFOpenOptionsSetErrorHandlerExtR(options.get(), on_error, &problem_);
  TIFFOpenOptionsSetWarningHandlerExtR(options.get(), on_warning, &problem_);
  TIFFOpenOptionsSetMaxSingleMemAlloc(options.get(), 4 * kGiB);
  handle_.reset(TIFFOpenExt(path.c_str(), mode, options.get()));
}

std::vector<Placement::GeoTag> TiffFile::geo_tags() const {
  std::vector<Placement::GeoTag> tags;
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

void TiffFile::set_geo_tags(const std::vector<Placement::GeoTag>& tags) const {
  for (const auto& [tag, bytes] : tags) {
    const GeoField& geo = *std::ranges::find(kGeoFields, tag, &GeoField::tag);
    const TIFFFieldInfo info{
        tag, TIFF_VARIABLE2, TIFF_VARIABLE2, geo.type, FIELD_CUSTOM, 1, 1, const_cast<char*>(geo.name)};
    TIFFMergeFieldInfo(get(), &info, 1);
    TIFFSetField(get(), tag, static_cast<uint32_t>(bytes.size() / TIFFDataWidth(geo.type)), bytes.data());
  }
}

}  // namespace ortrain::data
