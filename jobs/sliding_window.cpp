#include "jobs/sliding_window.h"

#include <cmath>

namespace ortrain {

SlidingWindow::SlidingWindow(Engine& engine, data::Sample sample, SharedInputs shared, Frame window, double overlap,
                             Shape stretch_to)
    : engine_(engine),
      sample_(std::move(sample)),
      shared_(std::move(shared)),
      window_(std::move(window)),
      stretch_to_(std::move(stretch_to)),
      relations_(engine.geometry().relations()) {
  for (size_t axis = 0; axis < relations_.size(); ++axis) {
    const AxisRelation& relation = relations_[axis];
    axes_.push_back(lay_out(relation.scaled(sample_.input.shape()[axis]), window_.output[axis], relation.up, overlap));
  }
}

SlidingWindow::Axis SlidingWindow::lay_out(int64_t extent, int64_t window, int64_t alignment, double overlap) {
  Axis axis{.extent = extent, .totals = std::vector<float>(extent)};
  const int64_t stride = std::max(static_cast<int64_t>(window * (1 - overlap)) / alignment, int64_t{1}) * alignment;
  const int64_t last = round_up(std::max<int64_t>(extent - window, 0), alignment);
  for (int64_t start = 0; start < last; start += stride) axis.starts.push_back(start);
  axis.starts.push_back(last);
  // A Gaussian, since a window sees least context at its rim.
  for (int64_t i = 0; i < window; ++i) {
    const double deviations = (i - (window - 1) / 2.0) / (window / 8.0);
    axis.weights.push_back(std::exp(-deviations * deviations / 2));
  }
  for (const int64_t start : axis.starts) {
    for (int64_t i = 0; i < window && start + i < extent; ++i) axis.totals[start + i] += axis.weights[i];
  }
  return axis;
}

Shape SlidingWindow::output_shape() const {
  return stretch_to_.empty() ? blended_shape() : data::with_channels(stretch_to_, blended_shape().back());
}

InferenceShape SlidingWindow::shape_of_run(int64_t batch) const {
  int64_t in_a_row = 1;
  for (size_t axis = 1; axis < axes_.size(); ++axis) in_a_row *= std::ssize(axes_[axis].starts);
  return {batch_at(std::vector(std::min(batch, in_a_row), Shape(axes_.size()))).shape().inputs};
}

int64_t SlidingWindow::held_bytes() const {
  const TensorType all{blended_shape()};
  return all.bytes() / all.shape.front() * window_.output.front() + (stretch_to_.empty() ? 0 : all.bytes());
}

Shape SlidingWindow::blended_shape() const {
  Shape shape;
  for (const Axis& axis : axes_) shape.push_back(axis.extent);
  return data::with_channels(shape, engine_.model().outputs().front().channels());
}

Batch SlidingWindow::batch_at(std::span<const Shape> corners) const {
  std::vector<Region> boxes;
  for (Shape corner : corners) {
    for (size_t axis = 0; axis < corner.size(); ++axis) {
      const AxisRelation& relation = relations_[axis];
      corner[axis] = corner[axis] * relation.down / relation.up - relation.input_margin();
    }
    boxes.push_back(shifted(window_.input, corner));
  }
  return {stack_inputs(engine_.model(), std::vector(corners.size(), sample_), shared_, boxes)};
}

Tensor SlidingWindow::predict(StepCache<InferenceShape>& steps, std::span<const Shape> corners) const {
  const Batch batch = batch_at(corners);
  const PendingRun run = engine_.start(steps.get({batch.shape().inputs}), batch.run_inputs(engine_.model()));
  Tensor windows = std::move(engine_.finish(run).at(kPredictionOutput));
  engine_.backend().broadcast(windows.data(), windows.bytes(), 0);
  return windows;
}

// The band begins at the window's first row.
void SlidingWindow::blend(const float* window, const Shape& corner, Tensor& band) const {
  const Shape strides = packed_strides(band.shape());
  const int64_t channels = band.shape().back();
  float* sums = band.floats().data();
  const int64_t pixels = element_count(window_.output);
  for (int64_t pixel = 0; pixel < pixels; ++pixel) {
    float weight = 1;
    int64_t offset = 0;
    int64_t rest = pixel;
    for (size_t axis = axes_.size(); axis-- > 0; rest /= window_.output[axis]) {
      const int64_t within = rest % window_.output[axis];
      const int64_t position = corner[axis] + within;
      weight *= position < axes_[axis].extent ? axes_[axis].weights[within] / axes_[axis].totals[position] : 0;
      offset += (axis == 0 ? within : position) * strides[axis];
    }
    if (weight == 0) continue;
    for (int64_t c = 0; c < channels; ++c) sums[offset + c] += weight * window[pixel * channels + c];
  }
}

void SlidingWindow::run(StepCache<InferenceShape>& steps, int64_t batch, bool may_stop, const Rows& write) const {
  constexpr int64_t kBandElements = 1 << 22;
  if (stretch_to_.empty()) return slide(steps, batch, may_stop, write);
  Tensor blended(blended_shape());
  slide(steps, batch, may_stop, [&](const Region& region, const float* elements) {
    copy_box(region, elements, region, blended.data(), whole(blended.shape()), sizeof(float));
  });
  const data::Raster result = data::resized(data::Raster(std::move(blended)), stretch_to_, data::Interpolation::linear);
  Region band = whole(result.shape());
  const int64_t rows = std::max<int64_t>(kBandElements * stretch_to_.front() / element_count(band), 1);
  for (int64_t row = 0; row < stretch_to_.front(); row += rows) {
    band.front() = {row, std::min(row + rows, stretch_to_.front())};
    const Tensor elements = result.read(band);
    write(band, elements.floats().data());
  }
}

void SlidingWindow::slide(StepCache<InferenceShape>& steps, int64_t batch, bool may_stop, const Rows& write) const {
  Region done = whole(blended_shape());
  Shape band_shape = blended_shape();
  band_shape.front() = window_.output.front();
  Tensor band(band_shape);
  std::vector<std::vector<int64_t>> starts;
  for (const Axis& axis : axes_) starts.push_back(axis.starts);

  const std::vector<int64_t>& rows = axes_.front().starts;
  for (size_t row = 0; row < rows.size(); ++row) {
    starts.front() = {rows[row]};
    const std::vector<Shape> corners = grid(starts);
    for (size_t first = 0; first < corners.size(); first += batch) {
      if (may_stop && engine_.agrees_to_stop()) throw Interrupted();
      const auto some = std::span(corners).subspan(first, std::min<size_t>(batch, corners.size() - first));
      const Tensor windows = predict(steps, some);
      for (size_t i = 0; i < some.size(); ++i)
        blend(&windows.floats()[i * windows.size() / some.size()], some[i], band);
    }
    done.front() = {rows[row], row + 1 < rows.size() ? rows[row + 1] : axes_.front().extent};
    const std::span<float> sums = band.floats();
    write(done, sums.data());
    std::fill(std::shift_left(sums.begin(), sums.end(), element_count(done)), sums.end(), 0.0F);
  }
}

}  // namespace ortrain
