// The commands that make something to begin with: new unet and new cells.
#include "data/output/synthetic.h"
#include "jobs/answers/json_output.h"
#include "jobs/commands.h"
#include "runtime/error.h"
#include "training/run/output_guard.h"

namespace ortrain {
void require_free(const std::filesystem::path& path, const Recipe& recipe) {
  if (!recipe.overwrite && exists(path))
    fail("'{}' exists. Replace it by --overwrite, or choose another --out.", path.string());
}

Answer make_unet(const Recipe& recipe) {
  OutputGuard(files_read(recipe)).require_file_writable(recipe.out);
  require_free(recipe.out, recipe);
  make_folder(recipe.out.parent_path());
  const int64_t parameters = write_unet(recipe.out, recipe.unet);
  return {written_json(recipe.out, "parameters", parameters),
          {text("{}: a U-Net of {} parameters", recipe.out.string(), parameters)}};
}

Answer make_cells(const Recipe& recipe) {
  const auto [count, side] = recipe.cells;
  if (count < 1 || side < 32 || side > 16384) fail("--count must be at least 1, and --side from 32 to 16384.");
  for (const char* name : {"images", "masks"}) {
    require_folder_writable(recipe.out / name);
    require_free(recipe.out / name, recipe);
  }
  data::write_synthetic_cells(recipe.out, count, side, recipe.load.seed);
  return {written_json(recipe.out, "samples", count),
          {text("{}: {} pictures of cells and their masks", recipe.out.string(), count)}};
}

}  // namespace ortrain
