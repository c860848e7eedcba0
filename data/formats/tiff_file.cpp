#include "data/formats/tiff_file.h"

#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <cstring>

#include "runtime/error.h"
#include "runtime/units.h"

namespace ortrain::data {
namespace {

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

std::pair<std::string_view, uint32_t> TiffFile::other_field(uint32_t tag, TIFFDataType type) const {
  const TIFFField* found = TIFFFindField(get(), tag, type);
  const char* values = nullptr;
  if (found == nullptr) return {};
  if (TIFFFieldPassCount(found) == 0) {
    if (type != TIFF_ASCII || TIFFGetField(get(), tag, &values) != 1 || values == nullptr) return {};
    return {{values, std::strlen(values) + 1}, static_cast<uint32_t>(std::strlen(values) + 1)};
  }
  // libtiff makes up a field with a 32-bit count for each unknown tag that it meets.
  uint32_t count = 0;
  uint16_t short_count = 0;
  const bool is_long = TIFFFieldReadCount(found) == TIFF_VARIABLE2;
  const int done =
      is_long ? TIFFGetField(get(), tag, &count, &values) : TIFFGetField(get(), tag, &short_count, &values);
  if (done != 1 || values == nullptr) return {};
  count += short_count;
  return {{values, size_t{count} * TIFFFieldSetGetSize(found)}, count};
}

void TiffFile::set_other_field(uint32_t tag, TIFFDataType type, const std::string& bytes) const {
  const TIFFFieldInfo info{tag, TIFF_VARIABLE2, TIFF_VARIABLE2, type, FIELD_CUSTOM, 1, 1, const_cast<char*>("other")};
  if (TIFFFindField(get(), tag, type) == nullptr) TIFFMergeFieldInfo(get(), &info, 1);
  if (TIFFFieldPassCount(TIFFFindField(get(), tag, type)) == 0) {
    TIFFSetField(get(), tag, bytes.c_str());
  } else {
    TIFFSetField(get(), tag, static_cast<uint32_t>(bytes.size() / TIFFDataWidth(type)), bytes.data());
  }
}

}  // namespace ortrain::data
