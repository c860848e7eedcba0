// A trained model for other programs.
#include "jobs/answers/json_output.h"
#include "jobs/commands.h"
#include "jobs/export/deployment.h"
#include "jobs/result_files.h"
#include "jobs/usage.h"
#include "models/imported_model.h"
#include "runtime/error.h"
#include "training/run/output_guard.h"

namespace ortrain {
namespace {

data::PixelType pixels_of(const Recipe& recipe, const Engine& engine) {
  data::PixelType pixels =
      engine.card.pixels.value_or(data::PixelType{.channels = engine.model().inputs().front().channels()});
  if (const std::optional<data::Coding::Type> type = recipe.exporting.pixels; type && type != pixels.type) {
    pixels.type = *type;
    pixels.full_scale = *type == data::Coding::Type::f32 ? 1 : *type == data::Coding::Type::u8 ? UINT8_MAX : UINT16_MAX;
  }
  return pixels;
}

Deployment deployment_of(const Recipe& recipe, Engine& engine) {
  constexpr int64_t kLargeSide = 1 << 14;
  const Model& model = engine.model();
  if (model.inputs().size() > 1)
    fail("the model has a further input '{}', and an exported one takes an image alone. Use the model as it is.",
         model.inputs()[1].name);
  if (!engine.geometry().maps_images() || model.inputs().front().spatial_rank() > 3)
    fail("export is for models from images or volumes to such. Use this one as it is, or choose another --output.");
  if (model.imported().score_sources.contains(model.outputs().front().name))
    fail("the model ends in an ArgMax or a list of pixels. Export it from its framework with an image of scores.");
  const data::OutputOptions look = look_of(recipe, engine, false);
  const Shape large(model.inputs().front().spatial_rank(), kLargeSide);
  const data::Layout layout = layout_for(model, recipe.data.images);
  const data::Preparation preparation = preparation_for(model, recipe.data.images);
  data::standardised(data::constant({preparation.channels}, 0), preparation);  // Refuses lists that do not fit.
  const Usage usage(recipe, engine);
  return {.model = model,
          .sizes = engine.geometry(),
          .pixels = pixels_of(recipe, engine),
          .layout = layout,
          .preparation = preparation,
          .window = usage.window_for(preparation.resize.empty() ? large : preparation.resize, true),
          .overlap = recipe.usage.overlap,
          .task = look.rendering == data::Rendering::values ? data::Task::values
                  : look.independent                        ? data::Task::labels
                                                            : data::Task::classes,
          .head = head_of(model),
          .threshold = look.threshold,
          .classes = look.class_map};
}

}  // namespace

Answer export_model(Recipe recipe, Observer& observer) {
  const std::string extension = lower_case(recipe.out.extension().string());
  if (extension != ".onnx" && extension != ".zip")
    fail("cannot tell what '{}' is to be. End it in .onnx for one file, or in .zip for a BioImage.IO package.",
         recipe.out.string());
  OutputGuard(files_read(recipe)).require_file_writable(recipe.out);
  require_free(recipe.out, recipe);
  recipe.execution.devices = {"cpu"};
  Engine engine(recipe, observer);
  recipe = with_card(recipe, engine.card);
  require_effect(recipe);
  const Deployment deployment = deployment_of(recipe, engine);
  make_folder(recipe.out.parent_path());
  if (extension == ".zip") {
    write_package(recipe, deployment, engine);
    return {written_json(recipe.out, "bytes", static_cast<int64_t>(file_size(recipe.out))),
            {text("{}: a BioImage.IO package", recipe.out.string())}};
  }
  write_standalone(recipe.out, deployment);
  return {
      written_json(recipe.out, "bytes", static_cast<int64_t>(file_size(recipe.out))),
      {text("{}: from `image` ({}, channels last){} to {}", recipe.out.string(), data::name_of(deployment.pixels.type),
            deployment.preparation.spacing.empty() ? "" : " and its `spacing`",
            deployment.task == data::Task::values ? "`values`" : "`mask` and `probabilities`")}};
}

}  // namespace ortrain
