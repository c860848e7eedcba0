// Scores each case of a data set on the very prediction that `infer` would write.
#pragma once

#include "jobs/destination.h"
#include "training/feed/examples.h"
#include "training/report/measures.h"

namespace ortrain {

// Takes probabilities, or the values of a model that has learnt those. Holds a whole case at a time.
class CaseTable final : public Destination {
 public:
  CaseTable(data::Dataset pairs, bool has_classes);

  const data::ImageSet& items() const { return items_; }
  std::string csv() const;

  int64_t most_at_once() const override { return 1; }
  std::shared_ptr<data::Writer> open(int64_t item, const Shape& shape, const data::Image& source) override;
  std::shared_ptr<data::Writer> open_common(const Shape& shape) override;
  std::vector<std::string> finish() override { return {}; }

 private:
  void score(int64_t item, Tensor prediction);

  data::Dataset pairs_;
  bool has_classes_;
  data::ImageSet items_;
  std::vector<std::pair<std::string, std::vector<Measure>>> rows_;
};

}  // namespace ortrain
