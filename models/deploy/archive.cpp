#include "models/deploy/archive.h"

#include <zip.h>

#include <memory>
#include <tuple>

#include "runtime/atomic_file.h"
#include "runtime/error.h"
#include "runtime/units.h"

namespace ortrain {
namespace {

using Archive = std::unique_ptr<zip_t, void (*)(zip_t*)>;

}  // namespace

std::optional<std::string> read_member(const std::filesystem::path& archive, const std::string& name, int64_t most) {
  const Archive zip(zip_open(archive.c_str(), ZIP_RDONLY, nullptr), zip_discard);
  zip_stat_t status;
  if (!zip || zip_stat(zip.get(), name.c_str(), 0, &status) != 0) return std::nullopt;
  if (status.size > static_cast<uint64_t>(most)) fail("its '{}' is over the limit of {}.", name, format_bytes(most));
  const std::unique_ptr<zip_file_t, int (*)(zip_file_t*)> member(zip_fopen_index(zip.get(), status.index, 0),
                                                                 zip_fclose);
  // A piece at a time, since the size may be a lie. Reading to the end checks the sum.
  std::string content;
  std::string piece(kMiB, '\0');
  zip_int64_t count = -1;
  while (member && content.size() <= status.size && (count = zip_fread(member.get(), piece.data(), piece.size())) > 0)
    content.append(piece, 0, count);
  if (count != 0) fail("its '{}' is damaged or encrypted. Download the package again.", name);
  return content;
}

void write_archive(const std::filesystem::path& file, const std::vector<std::pair<std::string, std::string>>& members) {
  // The same model gives the same bytes on any day.
  constexpr zip_uint16_t kFirstOfJanuary1980 = 1 << 5 | 1;
  AtomicFile target(file);
  Archive zip(zip_open(target.temporary().c_str(), ZIP_CREATE | ZIP_TRUNCATE, nullptr), zip_discard);
  const auto require = [&](bool done) {
    if (!done)
      fail("cannot write '{}': {}. Choose a place that has room.", file.string(),
           zip ? zip_strerror(zip.get()) : "it cannot be made");
  };
  require(zip != nullptr);
  for (const auto& [name, content] : members) {
    zip_source_t* source = zip_source_buffer(zip.get(), content.data(), content.size(), 0);
    const zip_int64_t index = source == nullptr ? -1 : zip_file_add(zip.get(), name.c_str(), source, ZIP_FL_ENC_UTF_8);
    if (index < 0) zip_source_free(source);
    require(index >= 0 && zip_set_file_compression(zip.get(), index, ZIP_CM_DEFLATE, 1) == 0 &&
            zip_file_set_dostime(zip.get(), index, 0, kFirstOfJanuary1980, 0) == 0);
  }
  require(zip_close(zip.get()) == 0);
  std::ignore = zip.release();  // Closing has freed it.
  target.commit();
}

}  // namespace ortrain
