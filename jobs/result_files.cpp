#include "jobs/result_files.h"

#include <algorithm>
#include <utility>

#include "data/formats/encoders.h"
#include "data/output/canvas.h"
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

// A file that several results share. It is finished with the last of them.
struct SharedFile {
  std::shared_ptr<Writer> writer;
  Shape part_shape;
  int64_t parts_left = 0;
};

// One index along the first axis of a shared file; or of a volume, which has that axis, so many indices as it is deep.
class PartWriter final : public Writer {
 public:
  PartWriter(std::shared_ptr<SharedFile> file, int64_t index, bool is_volume)
      : file_(std::move(file)), index_(index), is_volume_(is_volume) {}

  void write(const Region& region, const float* elements) override {
    Region within = region;
    if (!is_volume_) within.insert(within.begin(), {0, 1});
    const int64_t first = index_ * (is_volume_ ? file_->part_shape.front() : 1);
    within.front() = {within.front().begin + first, within.front().end + first};
    file_->writer->write(within, elements);
  }
  Warnings finish() override {
    return --file_->parts_left == 0 ? std::exchange(file_->writer, {})->finish() : Warnings{};
  }

 private:
  std::shared_ptr<SharedFile> file_;
  int64_t index_;
  bool is_volume_;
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
  MarkedWriter(std::shared_ptr<Writer> writer, const ResultMarks& marks, fs::path file)
      : writer_(std::move(writer)), marks_(marks), file_(std::move(file)) {}

  void write(const Region& region, const float* elements) override { writer_->write(region, elements); }
  Warnings finish() override {
    Warnings warnings = writer_->finish();
    marks_.mark(file_);
    return warnings;
  }

 private:
  std::shared_ptr<Writer> writer_;
  const ResultMarks& marks_;
  fs::path file_;
};

class ResultFiles final : public Destination {
 public:
  ResultFiles(const data::ImageSet& items, Port port, const Recipe& recipe, data::OutputOptions look,
              std::vector<double> factors)
      : items_(items),
        port_(std::move(port)),
        out_(recipe.out),
        look_(std::move(look)),
        factors_(std::move(factors)),
        format_(recipe.results.format),
        overlay_(recipe.results.overlay),
        is_folder_(!is_npy_name(out_) && !data::is_image_name(out_)),
        marks_(is_folder_ ? out_ : out_.parent_path()) {
    if (!port_.is_image() && (overlay_ || data::is_image_name(out_))) {
      fail("the model's '{}' is no image, and cannot be written as one. Use --out with a .npy file.", port_.name);
    }
    if (overlay_ && port_.spatial_rank() != 2) fail("--overlay is for 2-D images.");
    if (is_folder_ && out_.has_extension() && !is_directory(out_) && looks_like_a_picture(out_)) {
      fail("cannot write '{}'. Use .png, .jpg, .tif, .ome.tif, .ome.zarr, .nii, .nii.gz or .npy, or a folder.",
           out_.string());
    }
    if (!format_.empty() && !(is_folder_ && port_.is_image()))
      fail("--format is for images that go into a folder. Leave it out: the name of a file says its format.");
    require_no_clash(files_read(recipe), recipe.overwrite);
  }

  // Each holds files open.
  int64_t most_at_once() const override { return is_folder_ || overlay_ ? 64 : INT64_MAX; }

  std::shared_ptr<Writer> open(int64_t item, const Shape& shape, const data::Image& source) override {
    std::shared_ptr<Writer> writer =
        is_npy_name(path_of(item))
            ? open_part(item, shape)
            : data::over_source(open_part(item, data::shape_in_file(source, shape)), source, shape);
    return overlay_ ? std::make_shared<TwoWriters>(writer, open_overlay(item, shape, source)) : writer;
  }

  std::shared_ptr<Writer> open_common(const Shape& shape) override {
    if (!is_npy_name(out_))
      fail("the model's output is {} for the whole batch. Use --out with a .npy file.", to_string(shape));
    make_folder(out_.parent_path());
    return data::create_npy(out_, shape, port_.to_ours);
  }

  Warnings finish() override { return {}; }

 private:
  static bool looks_like_a_picture(const fs::path& path) {
    const fs::path extension = path.extension();
    return extension == ".bmp" || extension == ".gif" || extension == ".webp" || extension == ".npz";
  }

  static bool is_flat(const fs::path& path) {
    const data::ImageFormat format = data::format_named_by(path);
    return format == data::ImageFormat::png || format == data::ImageFormat::jpeg;
  }

  // The items whose results share a file with this one's: a stack gives a stack.
  Range sharers_of(int64_t item) const {
    if (!is_folder_) return {0, std::ssize(items_)};
    const data::Item& source = items_[item];
    const bool stacks = port_.is_image() && port_.spatial_rank() == std::ssize(source.extent()) && !source.is_tensor &&
                        !is_flat("a." + format_);
    return stacks ? Range{item - source.page, item - source.page + source.pages} : Range{item, item + 1};
  }

  fs::path path_of(int64_t item) const {
    if (!is_folder_) return out_;
    const data::Item& source = items_[item];
    const bool stacks = sharers_of(item).size() > 1;
    // Only the rank of a result decides its extension.
    const Shape shape(stacks ? 4 : port_.spatial_rank() + 1, 1);
    const std::string extension = !port_.is_image()  ? ".npy"
                                  : !format_.empty() ? "." + format_
                                                     : data::output_extension(source.file, shape, look_.rendering);
    return out_ / ((stacks ? source.series : source.stem()) + extension);
  }

  fs::path overlay_path(int64_t item) const {
    if (is_folder_) return out_ / (items_[item].stem() + "_overlay.png");
    const std::string sample = items_.size() == 1 ? "" : "_" + fs::path(items_[item].stem()).filename().string();
    return out_.parent_path() / (out_.stem().string() + sample + "_overlay.png");
  }

  // The files that are an item's own, or of which it is the first part.
  std::vector<fs::path> own_files(int64_t item) const {
    std::vector<fs::path> files;
    if (is_folder_ && sharers_of(item).begin == item) files.push_back(path_of(item));
    if (overlay_) files.push_back(overlay_path(item));
    return files;
  }

  void require_writable(const OutputGuard& guard, const fs::path& file) const {
    if (data::format_named_by(file) != data::ImageFormat::zarr) return guard.require_file_writable(file);
    guard.require_apart(file);
    data::require_room_for_store(file);
    require_folder_writable(file);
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
    if (!is_folder_) require_writable(guard, out_);
    std::map<fs::path, const data::Item*> makers;
    for (int64_t i = 0; i < std::ssize(items_); ++i) {
      for (const fs::path& file : own_files(i)) {
        require_writable(guard, file);
        if (!overwrites) marks_.require_replaceable(file);
        if (const auto [other, is_new] = makers.try_emplace(file, &items_[i]); !is_new) {
          fail("the results of '{}' and '{}' would have one name, '{}'. Rename one, or run them apart.",
               other->second->file.string(), items_[i].file.string(), file.string());
        }
      }
    }
  }

  data::OutputOptions look_for(Range sharers, const Shape& shape) const {
    const data::Item& first = items_[sharers.begin];
    const data::Image source = first.open();
    std::vector<double> factors = factors_;
    const Shape extent = data::shape_in_file(source, shape);
    const bool lies_over = first.shape.size() == shape.size();
    for (size_t axis = factors.size(); lies_over && axis + 1 < shape.size(); ++axis)
      factors.push_back(static_cast<double>(first.shape[axis]) / extent[axis]);
    data::OutputOptions look = look_.like(source, factors);
    if (!lies_over) look.placement.reset();
    if (sharers.size() == first.pages) look.frames = first.frames;
    for (int64_t item = sharers.begin + first.pages; item < sharers.end; item += items_[item].pages)
      look.has_gaps |= items_[item].open().no_data.has_value();
    return look;
  }

  std::shared_ptr<Writer> create(const fs::path& path, Range sharers, const Shape& shape) const {
    make_folder((path.has_filename() ? path : path.parent_path()).parent_path());
    if (is_npy_name(path)) return data::create_npy(path, with_first(sharers.size(), shape), port_.to_ours);
    const data::OutputOptions look = look_for(sharers, shape);
    if (sharers.size() > 1 && (is_flat(path) || (shape.size() != 3 && look.frames != sharers.size())))
      fail("{} results cannot share '{}'. Use --out with a folder.", sharers.size(), path.string());
    Shape all = shape.size() == 3 ? with_first(1, shape) : shape;
    all.front() *= sharers.size();
    return data::create_image(path, all, look);
  }

  std::shared_ptr<Writer> open_part(int64_t item, const Shape& shape) {
    const Range sharers = sharers_of(item);
    const fs::path path = path_of(item);
    std::erase_if(open_files_, [](const auto& entry) { return entry.second->parts_left == 0; });
    if (!open_files_.contains(sharers.begin)) {
      std::shared_ptr<Writer> writer = create(path, sharers, shape);
      if (is_folder_) writer = std::make_shared<MarkedWriter>(writer, marks_, path);
      open_files_[sharers.begin] = std::make_shared<SharedFile>(SharedFile{writer, shape, sharers.size()});
    }
    const std::shared_ptr<SharedFile>& file = open_files_[sharers.begin];
    if (shape != file->part_shape) {
      fail("results of {} and of {} cannot share '{}'. Use --out with a folder.", to_string(file->part_shape),
           to_string(shape), path.string());
    }
    return std::make_shared<PartWriter>(file, item - sharers.begin, !is_npy_name(path) && shape.size() == 4);
  }

  std::shared_ptr<Writer> open_overlay(int64_t item, const Shape& shape, const data::Image& source) const {
    const fs::path path = overlay_path(item);
    make_folder(path.parent_path());
    const data::Raster picture =
        data::resized(data::values_of(source), Shape(shape.begin(), shape.end() - 1), data::Interpolation::linear);
    const data::OutputOptions look = look_.like(source, {});
    const std::shared_ptr<Writer> writer =
        data::create_overlay(path, data::shape_in_file(source, shape), data::as_in_file(source, picture), look);
    return data::over_source(std::make_shared<MarkedWriter>(writer, marks_, path), source, shape);
  }

  const data::ImageSet& items_;
  Port port_;
  fs::path out_;
  data::OutputOptions look_;
  std::vector<double> factors_;
  std::string format_;
  bool overlay_;
  bool is_folder_;
  ResultMarks marks_;
  std::map<int64_t, std::shared_ptr<SharedFile>> open_files_;  // By their first item.
};

void validate_threshold(float threshold, bool has_rival_channels, bool shows_classes) {
  if (!(threshold > 0 && threshold < 1)) fail("--threshold is a probability, above 0 and below 1.");
  if (!shows_classes)
    fail("--threshold is for masks and overlays, and this writes numbers. Leave it out, or use --write masks.");
  if (has_rival_channels) {
    fail(
        "--threshold is for a model with one output channel, or with independent labels. In this one each pixel gets "
        "the "
        "likeliest class. Leave it out, or use --write probabilities.");
  }
}

}  // namespace

bool is_npy_name(const fs::path& path) { return path.extension() == ".npy" || path.extension() == ".NPY"; }

std::unique_ptr<Destination> make_result_files(const data::ImageSet& items, const Port& port, const Recipe& recipe,
                                               const data::OutputOptions& look, std::vector<double> factors) {
  return std::make_unique<ResultFiles>(items, port, recipe, look, std::move(factors));
}

data::OutputOptions look_of(const Recipe& recipe, const Engine& engine, bool to_tensor) {
  const ResultOptions& results = recipe.results;
  const bool gives_values = to_tensor || engine.card.task == data::Task::values;
  const data::Rendering rendering =
      results.rendering.value_or(gives_values ? data::Rendering::values : data::Rendering::mask);
  const bool shows_classes = rendering == data::Rendering::mask || results.overlay;
  const Head head = head_of(engine.model());
  const bool independent = engine.card.task ? engine.card.task == data::Task::labels : head == Head::sigmoid;
  const bool has_rival_channels =
      !independent && engine.model().outputs().front().is_image() && engine.model().outputs().front().channels() > 1;
  if (results.threshold) validate_threshold(*results.threshold, has_rival_channels, shows_classes);
  data::OutputOptions look{.rendering = rendering,
                           .logits = rendering != data::Rendering::probabilities && shows_classes &&
                                     (head == Head::none || head == Head::log_softmax),
                           .threshold = results.threshold.value_or(0.5F),
                           .class_map = engine.card.classes,
                           .independent = independent};
  if (results.value_range.empty()) return look;
  if (rendering == data::Rendering::mask || to_tensor)
    fail(
        "--value-range is for numbers that are written as a picture. Leave it out, or use --write values and an "
        "image.");
  look.value_range = data::parse_interval(results.value_range, "--value-range");
  return look;
}

}  // namespace ortrain
