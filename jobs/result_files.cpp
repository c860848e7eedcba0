#include "jobs/result_files.h"

#include "runtime/error.h"
#include "training/run/output_guard.h"
#include "training/run/result_marks.h"

namespace ortrain {
namespace {

namespace fs = std::filesystem;
using data::Writer;
using Warnings = std::vector<std::string>;

Shape with_first(int64_t extent, Shape shape) {
  shape.insert(shape.begin(), extent);
  return shape;
}

// One index along the first axis of a larger file, which is finished with it only if `completes`.
class SliceWriter final : public Writer {
 public:
  SliceWriter(std::shared_ptr<Writer> file, int64_t index, bool completes)
      : file_(std::move(file)), index_(index), completes_(completes) {}

  void write(const Region& region, const float* elements) override {
    Region within = region;
    within.insert(within.begin(), {index_, index_ + 1});
    file_->write(within, elements);
  }
  Warnings finish() override { return completes_ ? file_->finish() : Warnings{}; }

 private:
  std::shared_ptr<Writer> file_;
  int64_t index_;
  bool completes_;
};

class TwoWriters final : public Writer {
 public:
  TwoWriters(std::shared_ptr<Writer> first, std::shared_ptr<Writer> second)
      : first_(std::move(first)), second_(std::move(second)) {}

  void write(const Region& region, const float* elements) override {
    first_->write(region, elements);
    second_->write(region, elements);
  }
  Warnings finish() override {
    Warnings warnings = first_->finish();
    std::ranges::copy(second_->finish(), std::back_inserter(warnings));
    return warnings;
  }

 private:
  std::shared_ptr<Writer> first_;
  std::shared_ptr<Writer> second_;
};

class MarkedWriter final : public Writer {
 public:
  MarkedWriter(std::shared_ptr<Writer> writer, const ResultMarks& marks, std::vector<fs::path> files)
      : writer_(std::move(writer)), marks_(marks), files_(std::move(files)) {}

  void write(const Region& region, const float* elements) override { writer_->write(region, elements); }
  Warnings finish() override {
    Warnings warnings = writer_->finish();
    for (const fs::path& file : files_) marks_.mark(file);
    return warnings;
  }

 private:
  std::shared_ptr<Writer> writer_;
  const ResultMarks& marks_;
  std::vector<fs::path> files_;
};

class ResultFiles final : public Destination {
 public:
  ResultFiles(const data::ImageSet& items, Port port, const Recipe& recipe, data::OutputOptions look)
      : items_(items),
        port_(std::move(port)),
        out_(recipe.out),
        look_(std::move(look)),
        overlay_(recipe.results.overlay),
        is_folder_(!is_npy_name(out_) && !data::is_image_name(out_)),
        marks_(is_folder_ ? out_ : out_.parent_path()) {
    if (!port_.is_image() && (overlay_ || data::is_image_name(out_))) {
      fail("the model's '{}' is no image, and cannot be written as one. Use --out with a .npy file.", port_.name);
    }
    if (overlay_ && port_.spatial_rank() != 2) fail("--overlay is for 2-D images.");
    if (is_folder_ && out_.has_extension() && !is_directory(out_) && looks_like_a_picture(out_)) {
      fail("cannot write '{}'. Use .png, .jpg, .tif, .nii, .nii.gz or .npy, or a folder.", out_.string());
    }
    require_no_clash(files_read(recipe), recipe.overwrite);
  }

  // Each holds files open.
  int64_t most_at_once() const override { return is_folder_ || overlay_ ? 64 : INT64_MAX; }

  std::shared_ptr<Writer> open(int64_t item, const Shape& shape, const data::Image& source) override {
    make_folder(is_folder_ ? out_ : out_.parent_path());
    data::OutputOptions look = look_;
    const Shape extent = port_.is_image() ? Shape(shape.begin(), shape.end() - 1) : Shape{};
    if (extent == items_[item].extent()) look.placement = source.placement;
    std::shared_ptr<Writer> writer = is_folder_ ? open_in_folder(item, shape, look) : open_in_file(item, shape, look);
    if (overlay_) {
      data::Raster picture = data::values_of(source);
      if (picture.extent() != extent) picture = data::resized(picture, extent, data::Interpolation::linear);
      writer = std::make_shared<TwoWriters>(writer, data::create_overlay(overlay_path(item), shape, picture, look));
    }
    return std::make_shared<MarkedWriter>(writer, marks_, own_files(item));
  }

  std::shared_ptr<Writer> open_common(const Shape& shape) override {
    if (!is_npy_name(out_))
      fail("the model's output is {} for the whole batch. Use --out with a .npy file.", to_string(shape));
    make_folder(out_.parent_path());
    return data::create_npy(out_, shape, port_.to_ours);
  }

  Warnings finish() override { return stack_ ? stack_->finish() : Warnings{}; }

 private:
  static bool looks_like_a_picture(const fs::path& path) {
    const fs::path extension = path.extension();
    return extension == ".bmp" || extension == ".gif" || extension == ".webp" || extension == ".npz";
  }

  fs::path path_in_folder(int64_t item, const Shape& shape) const {
    const data::Item& source = items_[item];
    return out_ /
           (source.stem() + (port_.is_image() ? data::output_extension(source.file, shape, look_.rendering) : ".npy"));
  }

  fs::path overlay_path(int64_t item) const {
    if (is_folder_) return out_ / (items_[item].stem() + "_overlay.png");
    const std::string sample = items_.size() == 1 ? "" : "_" + items_[item].stem();
    return out_.parent_path() / (out_.stem().string() + sample + "_overlay.png");
  }

  // The files that are an item's alone.
  std::vector<fs::path> own_files(int64_t item) const {
    std::vector<fs::path> files;
    // Only the rank of a result decides its extension.
    if (is_folder_) files.push_back(path_in_folder(item, Shape(port_.spatial_rank() + 1, 1)));
    if (overlay_) files.push_back(overlay_path(item));
    return files;
  }

  void require_no_clash(std::vector<fs::path> inputs, bool overwrites) const {
    for (const data::Item& item : items_) {
      if (item.page > 0) continue;
      inputs.push_back(item.file);
      std::error_code absent;
      if (is_folder_ && fs::equivalent(fs::absolute(item.file, absent).parent_path(), out_, absent))
        fail("writing to '{}' could replace the input '{}'. Choose another --out.", out_.string(), item.file.string());
    }
    const OutputGuard guard(inputs);
    if (is_folder_) require_folder_writable(out_);
    if (!is_folder_) guard.require_file_writable(out_);
    std::map<fs::path, const data::Item*> makers;
    for (int64_t i = 0; i < std::ssize(items_); ++i) {
      for (const fs::path& file : own_files(i)) {
        guard.require_file_writable(file);
        if (!overwrites) marks_.require_replaceable(file);
        if (const auto [other, is_new] = makers.try_emplace(file, &items_[i]); !is_new) {
          fail("the results of '{}' and '{}' would have one name, '{}'. Rename one, or run them apart.",
               other->second->file.string(), items_[i].file.string(), file.string());
        }
      }
    }
  }

  std::shared_ptr<Writer> open_in_folder(int64_t item, const Shape& shape, const data::OutputOptions& look) const {
    const fs::path path = path_in_folder(item, shape);
    if (!is_npy_name(path)) return data::create_image(path, shape, look);
    return std::make_shared<SliceWriter>(data::create_npy(path, with_first(1, shape), port_.to_ours), 0, true);
  }

  std::shared_ptr<Writer> open_in_file(int64_t item, const Shape& shape, const data::OutputOptions& look) {
    if (items_.size() == 1 && !is_npy_name(out_)) return data::create_image(out_, shape, look);
    if (!stack_) {
      stack_ = create_stack(with_first(std::ssize(items_), shape), look);
      sample_shape_ = shape;
    }
    if (shape != sample_shape_) {
      fail("results of {} and of {} cannot share '{}'. Use --out with a folder.", to_string(sample_shape_),
           to_string(shape), out_.string());
    }
    return std::make_shared<SliceWriter>(stack_, item, false);
  }

  std::shared_ptr<Writer> create_stack(const Shape& shape, const data::OutputOptions& look) const {
    if (is_npy_name(out_)) return data::create_npy(out_, shape, port_.to_ours);
    if (port_.spatial_rank() != 2 || out_.extension() == ".png" || out_.extension() == ".jpg") {
      fail("{} results cannot share '{}'. Use --out with a folder.", items_.size(), out_.string());
    }
    return data::create_image(out_, shape, look);
  }

  const data::ImageSet& items_;
  Port port_;
  fs::path out_;
  data::OutputOptions look_;
  bool overlay_;
  bool is_folder_;
  ResultMarks marks_;
  std::shared_ptr<Writer> stack_;
  Shape sample_shape_;
};

bool gives_logits(const Model& model) {
  std::vector<Shape> shapes;
  for (const Port& port : model.inputs()) shapes.push_back(port.example);
  const Head head = model.bind(shapes).outputs.front().head;
  return head == Head::none || head == Head::log_softmax;
}

void validate_threshold(float threshold, const Port& output, bool shows_classes) {
  if (!(threshold > 0 && threshold < 1)) fail("--threshold is a probability, above 0 and below 1.");
  if (!shows_classes)
    fail("--threshold is for masks and overlays, and this writes numbers. Leave it out, or use --write masks.");
  if (output.channels() > 1) {
    fail(
        "--threshold is for a model with one output channel. This one has {}, and each pixel gets the likeliest class. "
        "Leave it out, or use --write probabilities.",
        output.channels());
  }
}

}  // namespace

bool is_npy_name(const fs::path& path) { return path.extension() == ".npy" || path.extension() == ".NPY"; }

data::ImageSet open_items(const Model& model, const std::vector<fs::path>& paths) {
  data::ImageSet items;
  for (const fs::path& path : paths) {
    std::ranges::move(data::open_images(path, layout_of(model.inputs().front())), std::back_inserter(items));
  }
  return items;
}

std::unique_ptr<Destination> make_result_files(const data::ImageSet& items, const Port& port, const Recipe& recipe,
                                               const data::OutputOptions& look) {
  return std::make_unique<ResultFiles>(items, port, recipe, look);
}

data::OutputOptions look_of(const Recipe& recipe, const Engine& engine, bool to_tensor) {
  const ResultOptions& results = recipe.results;
  const bool gives_values = to_tensor || engine.card.task == data::Task::values;
  const data::Rendering rendering =
      results.rendering.value_or(gives_values ? data::Rendering::values : data::Rendering::mask);
  const bool shows_classes = rendering == data::Rendering::mask || results.overlay;
  if (results.threshold) validate_threshold(*results.threshold, engine.model().outputs().front(), shows_classes);
  return {.rendering = rendering,
          .logits = rendering != data::Rendering::probabilities && shows_classes && gives_logits(engine.model()),
          .threshold = results.threshold.value_or(0.5F),
          .class_map = engine.card.classes};
}

}  // namespace ortrain
