#include "api/arrays.h"

#include <algorithm>
#include <numeric>

#include "runtime/error.h"

namespace ortrain {
namespace {

// Writes a tensor of `shape` that starts at `offset` of a larger one.
class PartWriter final : public data::Writer {
 public:
  PartWriter(std::shared_ptr<Tensor> all, int64_t offset, const Shape& shape)
      : all_(std::move(all)), offset_(offset), part_(whole(shape)) {}

  void write(const Region& region, const float* elements) override {
    copy_box(region, elements, region, all_->floats().data() + offset_, part_, sizeof(float));
  }
  std::vector<std::string> finish() override { return {}; }

 private:
  std::shared_ptr<Tensor> all_;
  int64_t offset_;
  Region part_;
};

// One channel with the values that the training masks had or, where those were colours, with the classes' numbers.
// Independent labels get a channel of 0 and 1 each.
data::Raster masks_of(const data::Raster& output, const data::OutputOptions& look) {
  const int64_t channels = output.channels();
  const data::Classifier classify(channels, look);
  if (look.independent && channels > 1) {
    return data::changed(output, [=](float* values, int64_t pixels) {
      for (float& value : std::span(values, pixels * channels)) value = classify.is_set(value) ? 1 : 0;
    });
  }
  std::vector<float> values;
  for (int index = 0; index < classify.classes(); ++index) {
    const data::Label label = look.class_map.value_or(data::ClassMap::plain(channels)).label_for(index);
    values.push_back(label);
  }
  if (std::ranges::max(values) >= data::kFirstColour) std::iota(values.begin(), values.end(), 0.0F);
  return data::mapped(output, 1, [=](const float* from, float* to, int64_t pixels) {
    for (int64_t pixel = 0; pixel < pixels; ++pixel) to[pixel] = values[classify(from + pixel * channels)];
  });
}

}  // namespace

Tensor to_tensor(const api::Array& array, const std::string& name) {
  if (array.shape.size() > kMaxRank || element_count(array.shape) != std::ssize(array.values)) {
    fail("'{}' has shape {} but {} values. They must agree, on at most {} axes.", name, to_string(array.shape),
         array.values.size(), kMaxRank);
  }
  return {array.shape, array.values};
}

api::Array to_array(const Tensor& tensor) { return {tensor.shape(), {tensor.floats().begin(), tensor.floats().end()}}; }

data::ImageSet open_data(const api::Data& data, const data::Layout& layout, const std::string& name) {
  if (const auto* path = std::get_if<std::filesystem::path>(&data)) return data::open_images(*path, layout);
  if (const auto* array = std::get_if<api::Array>(&data)) return data::images_of(to_tensor(*array, name), layout, name);
  const data::Files& paths = std::get<data::Files>(data);
  if (paths.empty()) fail("the list of {} is empty.", name);
  return data::open_all_images(paths, layout);
}

void ArrayDestination::expect(const data::ImageSet& items, const data::OutputOptions& look) {
  items_ = std::ssize(items);
  look_ = look;
}

std::shared_ptr<data::Writer> ArrayDestination::open(int64_t item, const Shape& shape, const data::Image& source) {
  Shape all = shape;
  all.insert(all.begin(), items_);
  if (!all_) all_ = std::make_shared<Tensor>(all);
  if (all_->shape() != all) {
    fail(
        "the result for '{}' differs in size from the others, so they make no array. Predict one image at a time, or "
        "into files.",
        source.name);
  }
  return std::make_shared<PartWriter>(all_, item * element_count(shape), shape);
}

std::shared_ptr<data::Writer> ArrayDestination::open_common(const Shape& shape) {
  all_ = std::make_shared<Tensor>(shape);
  return std::make_shared<PartWriter>(all_, 0, shape);
}

api::Array ArrayDestination::result() const {
  const data::Raster ours(all_->shape(), [this](const Region& region, float* to) {
    copy_box(region, all_->data(), whole(all_->shape()), to, region, sizeof(float));
  });
  const data::Raster users =
      data::transposed(look_.rendering == data::Rendering::mask ? masks_of(ours, look_) : ours, to_users_);
  api::Array array{users.shape(), std::vector<float>(element_count(users.shape()))};
  users.read(whole(array.shape), array.values.data());
  return array;
}

}  // namespace ortrain
