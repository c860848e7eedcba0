#include "data/output/writer.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>
#include <numeric>
#include <utility>

#include "data/formats/readers.h"
#include "data/output/canvas.h"
#include "runtime/error.h"
#include "runtime/words.h"

namespace ortrain::data {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kPiece = 1 << 18;
constexpr NumberType kFloat{NumberType::Kind::real, 4};

class NpyWriter final : public Writer {
 public:
  NpyWriter(const fs::path& path, const Shape& shape, const std::vector<int>& permutation)
      : file_(path), to_model_(inverse_permutation(permutation)), shape_(shape), missing_(element_count(shape)) {
    if (!permutation.empty()) shape_ = permuted(shape, to_model_);
    const std::string header = npy_header(shape_);
    file_.append(header);
    data_offset_ = std::ssize(header);
  }

  void write(const Region& region, const float* elements) override {
    for_each_piece(region, kPiece, [&](const Region& piece) {
      Tensor values(shape_of(piece));
      std::memcpy(values.data(), elements + offset_of(piece, region), values.bytes());
      Region place = piece;
      for (size_t axis = 0; axis < to_model_.size(); ++axis) place[axis] = piece[to_model_[axis]];
      values = transposed(Raster(std::move(values)), to_model_).read();
      const float* from = values.floats().data();
      const std::lock_guard lock(mutex_);
      for_each_run(place, shape_, [&](int64_t offset, int64_t count) {
        file_.write_at(data_offset_ + offset * kFloat.bytes, from, count * kFloat.bytes);
        from += count;
      });
      missing_ -= values.size();
    });
  }

  std::vector<std::string> finish() override {
    check(missing_ == 0, "not every element of '{}' was written exactly once", file_.target().string());
    file_.commit(false);
    return {};
  }

 private:
  AtomicFile file_;
  std::vector<int> to_model_;
  Shape shape_;
  int64_t missing_;
  int64_t data_offset_ = 0;
  std::mutex mutex_;
};

uint8_t to_byte(float value) { return value > 0 ? static_cast<uint8_t>(std::lround(std::min(value, 1.F) * 255)) : 0; }

// What the writers of image files share. A subclass turns a piece of the model's output into the picture's bytes.
class ImageWriter : public Writer {
 public:
  void write(const Region& region, const float* elements) final {
    check(region.back().size() == channels_ || is_empty(region), "writing only some channels of '{}'", path_.string());
    for_each_piece(region, kPiece, [&](const Region& piece) {
      Region place = piece;
      if (place.size() == 3) place.insert(place.begin(), {0, 1});
      place[3] = {0, picture_.shape[3]};
      std::vector<uint8_t> bytes(element_count(place) * picture_.type.bytes);
      render(piece, elements + offset_of(piece, region), element_count(piece) / channels_, bytes.data());
      canvas_->put(place, bytes.data());
    });
  }

  std::vector<std::string> finish() override {
    canvas_->finish();
    return {};
  }

 protected:
  ImageWriter(fs::path path, const Shape& shape, const OutputOptions& options)
      : path_(std::move(path)),
        format_(format_named_by(path_)),
        options_(options),
        picture_{.shape = shape, .placement = options.placement, .frames = options.frames} {
    if (format_ == ImageFormat::none) {
      fail(
          "cannot tell the format from the name '{}'. End it in .png, .tif, .ome.tif, .ome.zarr, .jpg, .nii, .nii.gz "
          "or .npy.",
          path_.string());
    }
    if (shape.size() != 3 && shape.size() != 4) {
      fail("cannot write '{}': an output of shape {} is no image. Write to a .npy file.", path_.string(),
           to_string(shape));
    }
    if (shape.size() == 3) picture_.shape.insert(picture_.shape.begin(), 1);
    channels_ = shape.back();
  }

  bool is_flat() const { return format_ == ImageFormat::png || format_ == ImageFormat::jpeg; }
  bool is_nifti() const { return format_ == ImageFormat::nifti || format_ == ImageFormat::nifti_gz; }

  void open(int64_t channels, NumberType type = {}) {
    if (is_flat() && (picture_.shape[0] > 1 || (channels != 1 && channels != 3))) {
      fail(
          "cannot write '{}': PNG and JPEG hold one grey or colour picture, and this is {} of {} channels. Write to a "
          ".tif or .npy file.",
          path_.string(), picture_.shape[0], channels);
    }
    picture_.shape[3] = channels;
    picture_.type = type;
    canvas_.emplace(path_, picture_);
  }

  bool is_gap(const float* pixel) const { return options_.has_gaps && std::isnan(*pixel); }

  virtual void render(const Region& piece, const float* from, int64_t pixels, uint8_t* to) = 0;

  fs::path path_;
  ImageFormat format_;
  OutputOptions options_;
  Picture picture_;
  int64_t channels_ = 0;

 private:
  std::optional<Canvas> canvas_;
};

class NumberWriter final : public ImageWriter {
 public:
  NumberWriter(const fs::path& path, const Shape& shape, const OutputOptions& options)
      : ImageWriter(path, shape, options) {
    const bool is_probability = options.rendering == Rendering::probabilities;
    const bool integers = is_flat() || options.value_range;
    picture_.is_colour = channels_ == 3 && !is_probability && options.is_colour;
    // Among integers no-data is black, and all else is at least one step lighter.
    if (options.has_gaps) picture_.no_data = integers ? 0 : NAN;
    open(channels_, !integers ? kFloat : NumberType{.bytes = options.deep && format_ != ImageFormat::jpeg ? 2 : 1});
  }

  std::vector<std::string> finish() override {
    // A little of a picture may overshoot, as a sharpened edge does.
    if (!options_.value_range && !options_.may_clamp && far_outside_ > element_count(picture_.shape) / 100) {
      fail(
          "cannot write '{}': its values run from {:.3g} to {:.3g}, and a picture holds the range 0 to 1. Say which "
          "values are black and white, as in --value-range={:.3g}:{:.3g}, or write the numbers to a .tif file.",
          path_.string(), low_, high_, std::min(low_, 0.F), std::max(high_, 1.F));
    }
    return ImageWriter::finish();
  }

 private:
  void render(const Region&, const float* from, int64_t pixels, uint8_t* to) override {
    std::vector<float> values(from, from + pixels * channels_);
    if (options_.rendering == Rendering::probabilities && options_.logits) {
      const int64_t group = options_.independent ? 1 : channels_;
      for (size_t at = 0; at < values.size(); at += group) activate(std::span(values).subspan(at, group));
    }
    if (picture_.type.is_integer()) return quantise(values, to);
    std::memcpy(to, values.data(), values.size() * sizeof(float));
  }

  void quantise(std::span<const float> values, uint8_t* to) {
    constexpr float kOvershoot = 0.1F;
    const auto [black, white] = options_.value_range.value_or(std::pair(0.F, 1.F));
    const int bytes = picture_.type.bytes;
    const auto most = static_cast<float>((1 << 8 * bytes) - 1);
    float low = INFINITY;
    float high = -INFINITY;
    int64_t outside = 0;
    for (const float value : values) {
      const float share = (value - black) / (white - black);
      low = std::min(low, value);
      high = std::max(high, value);
      outside += share < -kOvershoot || share > 1 + kOvershoot ? 1 : 0;
      const auto level =
          std::isnan(share) ? 0 : std::lround(std::clamp(share * most, options_.has_gaps ? 1.F : 0.F, most));
      for (int byte = 0; byte < bytes; ++byte) *to++ = static_cast<uint8_t>(level >> 8 * byte);
    }
    const std::lock_guard lock(mutex_);
    low_ = std::min(low_, low);
    high_ = std::max(high_, high);
    far_outside_ += outside;
  }

  static void activate(std::span<float> pixel) {
    if (pixel.size() == 1) {
      pixel[0] = 1 / (1 + std::exp(-pixel[0]));
      return;
    }
    const float largest = std::ranges::max(pixel);
    float sum = 0;
    for (float& value : pixel) sum += value = std::exp(value - largest);
    for (float& value : pixel) value /= sum;
  }

  std::mutex mutex_;
  float low_ = INFINITY;
  float high_ = -INFINITY;
  int64_t far_outside_ = 0;
};

// A channel for each independent label.
class LabelsWriter final : public ImageWriter {
 public:
  LabelsWriter(const fs::path& path, const Shape& shape, const OutputOptions& options)
      : ImageWriter(path, shape, options), classify_(channels_, options) {
    picture_.is_labels = true;
    if (options.has_gaps) picture_.no_data = kGap;
    open(channels_);
  }

 private:
  static constexpr uint8_t kGap = 128;

  void render(const Region&, const float* from, int64_t pixels, uint8_t* to) override {
    std::transform(from, from + pixels * channels_, to, [&, set = is_nifti() ? 1 : 255](const float& value) {
      return is_gap(&value) ? kGap : classify_.is_set(value) ? set : 0;
    });
  }

  Classifier classify_;
};

class MaskWriter final : public ImageWriter {
 public:
  MaskWriter(const fs::path& path, const Shape& shape, const OutputOptions& options)
      : ImageWriter(path, shape, options), classify_(channels_, options), seen_(classify_.classes()) {
    const bool fits = options.class_map && options.class_map->classes.size() == seen_.size();
    const ClassMap map = fits ? *options.class_map : ClassMap::plain(channels_);
    std::vector<Label> labels;
    for (int index = 0; index < seen_.size(); ++index) labels.push_back(map.label_for(index));
    choose_codes(labels, fits);
  }

  std::vector<std::string> finish() override {
    ImageWriter::finish();
    if (std::count(seen_.begin(), seen_.end(), true) > 1) return {};
    return {text(
        "the prediction in '{}' is constant: every pixel has the same class. If that is wrong, train longer or check "
        "that the images are scaled as in training.",
        path_.string())};
  }

 private:
  // For no-data: the highest byte that is no class's.
  static Label free_label(const std::vector<Label>& labels) {
    Label label = UINT8_MAX;
    while (label > 0 && std::ranges::count(labels, label) > 0) --label;
    return label > 0 ? label : UINT16_MAX;
  }

  // Masks have the values that the model's own had. Small ones, which would look black, get a palette.
  void choose_codes(std::vector<Label> labels, bool from_training) {
    const auto [least, most] = std::ranges::minmax(labels);
    const bool colours = most >= kFirstColour;
    if (colours ? is_nifti() || options_.has_gaps : least < 0 || most > UINT16_MAX || (is_nifti() && !from_training))
      std::iota(labels.begin(), labels.end(), 0);
    const bool dark = std::ranges::max(labels) < 127 && !is_nifti() && format_ != ImageFormat::zarr;
    const size_t classes = labels.size();
    if (options_.has_gaps) labels.push_back(free_label(labels));
    const Label largest = std::ranges::max(labels);
    const bool rgb = largest >= kFirstColour || (format_ == ImageFormat::jpeg && (dark || largest > UINT8_MAX));
    const int bytes = !rgb && largest > UINT8_MAX ? 2 : 1;
    if (dark && !rgb) picture_.palette.resize(largest + 1);
    for (int index = 0; index < labels.size(); ++index) {
      const Label label = labels[index];
      const Colour shown = index == classes ? colour_of(128)
                           : colours && rgb ? colour_of(label)
                           : classes == 2   ? colour_of(255 * index)
                                            : class_colour(index);
      if (!picture_.palette.empty()) picture_.palette[label] = shown;
      codes_.push_back(rgb ? shown : Colour{static_cast<uint8_t>(label), static_cast<uint8_t>(label >> 8)});
    }
    code_bytes_ = rgb ? 3 : bytes;
    picture_.is_labels = true;
    picture_.is_colour = rgb;
    if (options_.has_gaps) picture_.no_data = labels.back();
    open(rgb ? 3 : 1, {.bytes = bytes});
  }

  void render(const Region&, const float* from, int64_t pixels, uint8_t* to) override {
    for (int64_t i = 0; i < pixels; ++i, from += channels_) {
      const size_t index = is_gap(from) ? seen_.size() : classify_(from);
      if (index < seen_.size() && !seen_[index].load(std::memory_order_relaxed)) seen_[index] = true;
      for (int byte = 0; byte < code_bytes_; ++byte) *to++ = codes_[index][byte];
    }
  }

  Classifier classify_;
  std::vector<std::atomic<bool>> seen_;
  std::vector<Colour> codes_;  // The bytes of each class's pixel, and last of no-data.
  int code_bytes_ = 1;
};

class OverlayWriter final : public ImageWriter {
 public:
  OverlayWriter(const fs::path& path, const Shape& shape, Raster image, const OutputOptions& options)
      : ImageWriter(path, shape, options), image_(std::move(image)), classify_(channels_, options) {
    if (image_.extent() != Shape(shape.begin(), shape.end() - 1)) {
      fail("cannot lay an output of shape {} over an image of size {}. Leave --overlay out.", to_string(shape),
           to_string(image_.extent()));
    }
    picture_.is_colour = true;
    open(3);
  }

 private:
  void render(const Region& piece, const float* from, int64_t pixels, uint8_t* to) override {
    Region place = piece;
    place.back() = {0, image_.channels()};
    const Tensor image = image_.read(place);
    const float* pixel = image.floats().data();
    for (int64_t i = 0; i < pixels; ++i, from += channels_, pixel += image_.channels()) {
      to = std::ranges::copy(tinted(shown_colour({pixel, static_cast<size_t>(image_.channels())}),
                                    is_gap(from) ? 0 : classify_(from)),
                             to)
               .out;
    }
  }

  Raster image_;
  Classifier classify_;
};

class SourceWriter final : public Writer {
 public:
  SourceWriter(std::shared_ptr<Writer> writer, Raster valid, std::vector<int> permutation)
      : writer_(std::move(writer)), valid_(std::move(valid)), permutation_(std::move(permutation)) {}

  void write(const Region& region, const float* elements) override {
    for_each_piece(region, kPiece, [&](const Region& piece) {
      Tensor values(shape_of(piece));
      std::memcpy(values.data(), elements + offset_of(piece, region), values.bytes());
      if (valid_) mark_gaps(piece, values.floats());
      Region place;
      for (const int axis : permutation_) place.push_back(piece[axis]);
      values = transposed(Raster(std::move(values)), permutation_).read();
      writer_->write(place, values.floats().data());
    });
  }

  std::vector<std::string> finish() override { return writer_->finish(); }

 private:
  void mark_gaps(Region piece, std::span<float> values) const {
    const int64_t channels = std::exchange(piece.back(), {0, 1}).size();
    const Tensor valid = valid_.read(piece);
    for (int64_t pixel = 0; pixel < valid.size(); ++pixel) {
      if (valid.floats()[pixel] == 0) std::fill_n(&values[pixel * channels], channels, NAN);
    }
  }

  std::shared_ptr<Writer> writer_;
  Raster valid_;
  std::vector<int> permutation_;
};

std::vector<int> axes_in_file(const Image& source, size_t rank) {
  std::vector<int> permutation(rank);
  std::iota(permutation.begin(), permutation.end(), 0);
  if (source.placement && source.placement->reversed) std::reverse(permutation.begin(), permutation.end() - 1);
  return permutation;
}

}  // namespace

OutputOptions OutputOptions::like(const Image& source, const std::vector<double>& factors) const {
  OutputOptions result = *this;
  if (source.placement) result.placement = std::make_shared<WorldPlace>(source.placement->coarser(factors));
  result.deep = source.full_scale > UINT8_MAX || (source.full_scale == 1 && !source.one_bit && !source.is_tensor);
  result.is_colour = !source.is_measurement;
  result.has_gaps = source.no_data.has_value();
  return result;
}

Shape shape_in_file(const Image& source, const Shape& shape) {
  return permuted(shape, axes_in_file(source, shape.size()));
}

Raster as_in_file(const Image& source, const Raster& image) {
  return transposed(image, axes_in_file(source, image.shape().size()));
}

std::shared_ptr<Writer> over_source(std::shared_ptr<Writer> writer, const Image& source, const Shape& shape) {
  std::vector<int> permutation = axes_in_file(source, shape.size());
  Raster valid = source.stored.shape().size() == shape.size() ? valid_pixels(source) : Raster();
  if (!valid && std::ranges::is_sorted(permutation)) return writer;
  if (valid) valid = resized(valid, Shape(shape.begin(), shape.end() - 1), Interpolation::nearest);
  return std::make_shared<SourceWriter>(std::move(writer), std::move(valid), std::move(permutation));
}

Classifier::Classifier(int64_t channels, const OutputOptions& options)
    : channels_(channels),
      independent_(channels == 1 || options.independent),
      boundary_(options.logits ? std::log(options.threshold / (1 - options.threshold)) : options.threshold) {}

int Classifier::operator()(const float* pixel) const {
  const float* likeliest = std::max_element(pixel, pixel + channels_);
  const auto index = static_cast<int>(likeliest - pixel);
  if (!independent_) return index;
  return is_set(*likeliest) ? index + 1 : 0;
}

Colour shown_colour(std::span<const float> pixel) {
  if (pixel.size() < 3) return colour_of(to_byte(pixel[0]));
  return {to_byte(pixel[0]), to_byte(pixel[1]), to_byte(pixel[2])};
}

Colour tinted(Colour colour, int index) {
  for (int c = 0; c < 3 && index > 0; ++c) colour[c] = (3 * colour[c] + 2 * class_colour(index)[c]) / 5;
  return colour;
}

std::unique_ptr<Writer> create_npy(const fs::path& path, const Shape& shape, const std::vector<int>& permutation) {
  return std::make_unique<NpyWriter>(path, shape, permutation);
}

bool is_image_name(const fs::path& path) { return format_named_by(path) != ImageFormat::none; }

std::string output_extension(const fs::path& input, const Shape& shape, Rendering rendering) {
  const ImageFormat format = format_named_by(input);
  if (shape.size() != 3 && shape.size() != 4) return ".npy";
  if (format == ImageFormat::nifti) return ".nii";
  if (format == ImageFormat::nifti_gz) return ".nii.gz";
  if (format == ImageFormat::zarr) return ".ome.zarr";
  if (format == ImageFormat::ome_tiff || lower_case(extension_of(input)) == ".svs") return ".ome.tif";
  return format == ImageFormat::tiff || shape.size() == 4 || rendering != Rendering::mask ? ".tif" : ".png";
}

std::unique_ptr<Writer> create_image(const fs::path& path, const Shape& shape, const OutputOptions& options) {
  if (options.rendering == Rendering::mask && options.independent && !shape.empty() && shape.back() > 1)
    return std::make_unique<LabelsWriter>(path, shape, options);
  if (options.rendering == Rendering::mask) return std::make_unique<MaskWriter>(path, shape, options);
  return std::make_unique<NumberWriter>(path, shape, options);
}

std::unique_ptr<Writer> create_overlay(const fs::path& path, const Shape& shape, const Raster& image,
                                       const OutputOptions& options) {
  return std::make_unique<OverlayWriter>(path, shape, image, options);
}

std::vector<std::string> write_all(const Raster& raster, Writer& writer) {
  for_each_piece(whole(raster.shape()), kPiece, [&](const Region& piece) {
    const Tensor values = raster.read(piece);
    writer.write(piece, values.floats().data());
  });
  return writer.finish();
}

void write_part(Writer& writer, const Region& kept, const Region& region, const float* elements, bool drop_first_axis) {
  for_each_piece(intersect(kept, region), kPiece, [&](const Region& piece) {
    std::vector<float> values(element_count(piece));
    copy_box(piece, elements, region, values.data(), piece, sizeof(float));
    Region place;
    for (size_t axis = drop_first_axis ? 1 : 0; axis < piece.size(); ++axis) {
      place.push_back({piece[axis].begin - kept[axis].begin, piece[axis].end - kept[axis].begin});
    }
    writer.write(place, values.data());
  });
}

}  // namespace ortrain::data
