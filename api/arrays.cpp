#include "api/arrays.h"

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

}  // namespace

Tensor to_tensor(const api::Array& array, const std::string& name) {
  if (array.shape.size() > kMaxRank || element_count(array.shape) != std::ssize(array.values)) {
    fail("'{}' has shape {} but {} values. They must agree, on at most {} axes.", name, to_string(array.shape),
         array.values.size(), kMaxRank);
  }
  return {array.shape, array.values};
}

api::Array to_array(const Tensor& tensor) { return {tensor.shape(), {tensor.floats().begin(), tensor.floats().end()}}; }

data::ImageSet open_data(api::Data data, const data::Layout& layout, const std::string& name) {
  if (const auto* path = std::get_if<std::filesystem::path>(&data)) return data::open_images(*path, layout);
  const api::Array array = std::get<api::Array>(std::move(data));
  return data::images_of(to_tensor(array, name), layout, name);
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
  const data::Raster users = data::transposed(ours, to_users_);
  api::Array array{users.shape(), std::vector<float>(all_->size())};
  users.read(whole(array.shape), array.values.data());
  return array;
}

}  // namespace ortrain
