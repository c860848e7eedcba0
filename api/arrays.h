// Between the public interface's arrays and the library's tensors.
#pragma once

#include "jobs/destination.h"
#include "models/model.h"
#include "ortrain/ortrain.h"

namespace ortrain {

// Throws an Error that names the array if its values do not fill its shape.
Tensor to_tensor(const api::Array& array, const std::string& name);
api::Array to_array(const Tensor& tensor);
data::ImageSet open_data(const api::Data& data, const data::Layout& layout, const std::string& name);

// Gathers results into one array in the layout of `port`.
class ArrayDestination final : public Destination {
 public:
  explicit ArrayDestination(const Port& port) : to_users_(port.to_users()) {}

  void expect(const data::ImageSet& items, const data::OutputOptions& look) override;
  std::shared_ptr<data::Writer> open(int64_t item, const Shape& shape, const data::Image& source) override;
  std::shared_ptr<data::Writer> open_common(const Shape& shape) override;
  std::vector<std::string> finish() override { return {}; }
  api::Array result() const;

 private:
  std::vector<int> to_users_;
  int64_t items_ = 0;
  data::OutputOptions look_;
  std::shared_ptr<Tensor> all_;
};

}  // namespace ortrain
