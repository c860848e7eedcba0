// A libFuzzer target: whatever a file or a store's metadata holds, it must give pixels or a user's Error.
#include <unistd.h>

#include <fstream>

#include "data/cases/image_set.h"
#include "runtime/error.h"

namespace {

namespace fs = std::filesystem;
using namespace ortrain;

void read(const fs::path& path, const data::Layout& layout) {
  try {
    const data::Raster values = data::prepare(data::open_images(path, layout).back().open(), {.replace_nan = 0});
    values.read(intersect(whole(values.shape()), whole(Shape(values.shape().size(), 24))));
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): refusing is right.
  }
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const fs::path folder = fs::temp_directory_path() / text("ortrain-fuzz-{}", getpid());
  const auto put = [&](const fs::path& name) {
    fs::create_directories((folder / name).parent_path());
    std::ofstream(folder / name, std::ios::binary)
        .write(reinterpret_cast<const char*>(data), static_cast<std::streamsize>(size));
  };
  // JSON is tried as the metadata of either version, for a group and for its array alike, and as a chunk.
  if (size > 0 && data[0] == '{') {
    for (const char* name : {"2/.zarray", "2/0.0", "3/zarr.json", "3/0/zarr.json", "3/c/0/0"}) put(name);
    for (const char* store : {"2", "3"}) read(folder / store, {});
  } else {
    put("file");
    read(folder / "file", {.rank = 4 + static_cast<int>(size % 2), .channels = static_cast<int64_t>(size % 5)});
  }
  fs::remove_all(folder);
  return 0;
}
