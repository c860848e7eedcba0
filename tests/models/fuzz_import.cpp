// A libFuzzer target: whatever a file holds, it must give a model or a user's Error.
#include <unistd.h>

#include <fstream>

#include "models/model.h"
#include "runtime/error.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::filesystem::path file =
      std::filesystem::temp_directory_path() / ortrain::text("ortrain-fuzz-{}.onnx", getpid());
  std::ofstream(file, std::ios::binary).write(reinterpret_cast<const char*>(data), static_cast<std::streamsize>(size));
  try {
    const ortrain::Model model(file, {.restore_biases = size % 2 == 0, .dropout = size % 3 == 0 ? 0.5F : 0});
    ortrain::Shape larger = model.inputs().front().example_size();
    for (int64_t& extent : larger) extent *= 2;
    model.bind(model.input_shapes(3, larger), {.batch_statistics = true, .dropout = true});
  } catch (const ortrain::Error&) {  // NOLINT(bugprone-empty-catch): refusing is right.
  }
  std::filesystem::remove(file);
  return 0;
}
