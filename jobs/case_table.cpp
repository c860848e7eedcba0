#include "jobs/case_table.h"

#include "runtime/error.h"
#include "training/feed/batch.h"
#include "training/report/case_scores.h"

namespace ortrain {
namespace {

class Gatherer final : public data::Writer {
 public:
  Gatherer(const Shape& shape, std::function<void(Tensor)> take) : all_(shape), take_(std::move(take)) {}

  void write(const Region& region, const float* elements) override {
    copy_box(region, elements, region, all_.data(), whole(all_.shape()), sizeof(float));
  }
  std::vector<std::string> finish() override {
    take_(std::move(all_));
    return {};
  }

 private:
  Tensor all_;
  std::function<void(Tensor)> take_;
};

}  // namespace

CaseTable::CaseTable(data::Dataset pairs, bool has_classes) : pairs_(std::move(pairs)), has_classes_(has_classes) {
  constexpr int64_t kMostPixels = int64_t{1} << 29;
  for (int64_t index = 0; index < pairs_.size(); ++index) {
    const data::Item& image = items_.emplace_back(pairs_.at(index).image);
    if (element_count(image.extent()) > kMostPixels)
      fail("'{}' has over {} pixels, too many for --per-case. Evaluate it alone.", pairs_.name(index), kMostPixels);
    rows_.push_back({image.file.empty() ? pairs_.name(index) : image.stem(), {}});
  }
}

std::string CaseTable::csv() const { return cases_csv(rows_); }

std::shared_ptr<data::Writer> CaseTable::open(int64_t item, const Shape& shape, const data::Image& /*source*/) {
  return std::make_shared<Gatherer>(shape, [this, item](Tensor prediction) { score(item, std::move(prediction)); });
}

std::shared_ptr<data::Writer> CaseTable::open_common(const Shape& /*shape*/) { bug("a case has no result of its own"); }

void CaseTable::score(int64_t item, Tensor prediction) {
  const Shape extent(prediction.shape().begin(), prediction.shape().end() - 1);
  const data::Sample sample = with_target_extent(pairs_.scoring_sample(item), extent);
  ScoredCase one{std::move(prediction), sample.target.read(), sample.weight ? sample.weight.read() : Tensor(),
                 pairs_.survey().cases.at(item).spacing};
  one.spacing.resize(extent.size(), 1);
  for (size_t axis = 0; axis < extent.size(); ++axis)
    one.spacing[axis] *= 1.0 * items_[item].shape[axis] / extent[axis];
  const bool excludes = pairs_.task() == data::Task::classes && one.target.shape().back() > 1;
  rows_[item].second = has_classes_ ? mask_scores(one, excludes, channel_names(pairs_)) : picture_scores(one);
}

}  // namespace ortrain
