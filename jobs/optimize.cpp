#include "jobs/optimize.h"

#include <chrono>
#include <cmath>
#include <numeric>

#include "jobs/result_files.h"
#include "jobs/train.h"
#include "runtime/error.h"
#include "training/feed/batch.h"
#include "training/step/lbfgs.h"

namespace ortrain {
namespace {

// The gradient of padding by reflection: what the padding got goes to the elements that it mirrors.
Tensor folded(Tensor gradient, const Shape& shape) {
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const int64_t padded = gradient.shape()[axis];
    if (padded == shape[axis]) continue;
    const int64_t inner = packed_strides(gradient.shape())[axis];
    const std::span<float> values = gradient.floats();
    for (int64_t outer = 0; outer < gradient.size(); outer += padded * inner) {
      for (int64_t index = shape[axis]; index < padded; ++index) {
        const int64_t mirrored = data::fill_index(index, shape[axis], data::Fill::reflect);
        for (int64_t i = 0; i < inner; ++i) values[outer + mirrored * inner + i] += values[outer + index * inner + i];
      }
    }
  }
  return gradient.shape() == shape ? std::move(gradient) : gradient.cropped(whole(shape));
}

// Shares the tensor's memory, so the tensor must outlive every read.
data::Raster view_of(const Tensor& tensor) {
  return {tensor.shape(), [&tensor](const Region& region, float* elements) {
            copy_box(region, tensor.data(), whole(tensor.shape()), elements, region, sizeof(float));
          }};
}

// The loss as a function of the first input.
class InputProblem {
 public:
  InputProblem(Engine& engine, data::ImageSet items, const OptimizeOptions& options)
      : engine_(engine),
        preparation_(preparation_for(engine, options.data.images)),
        items_(std::move(items)),
        loss_scale_(engine.backend().options().precision == Precision::fp16 ? 65536 : 1) {
    std::vector<int64_t> all(items_.size());
    std::iota(all.begin(), all.end(), 0);
    if (options.targets.empty()) {
      load_without_targets(options, all);
    } else {
      load_with_targets(options, all);
    }
    step_ = engine.compile(input_gradient_graph(engine.model(), batch_.shape(), options.objective));
  }

  const Plan& plan() const { return step_.plan; }
  Tensor first_point() const { return unpadded_.read(); }

  LossAndGradient at(const Tensor& point) {
    Batch batch = batch_;
    batch.inputs.front() = data::padded(view_of(point), batch_.inputs.front().shape());
    for (;; loss_scale_ /= 2) {
      RunInputs inputs = batch.run_inputs(engine_.model());
      inputs.tensors[kLossScaleInput] = Tensor::filled({}, loss_scale_);
      NamedTensors outputs = engine_.finish(engine_.start(step_, std::move(inputs)));
      Tensor& gradient = outputs.at(kGradientOutput);
      if (loss_scale_ > 1 && !is_finite(gradient)) continue;
      for (float& value : gradient.floats()) value /= loss_scale_;
      return {outputs.at(kLossOutput).at(0), folded(std::move(gradient), point.shape())};
    }
  }

  void write(const Tensor& point, Destination& files) const {
    for (int64_t i = 0; i < std::ssize(items_); ++i) {
      const data::Image source = items_[i].open();
      data::Raster result = data::slice(view_of(point), i);
      if (!source.is_tensor) result = unstandardised(result);
      data::write_all(result, *files.open(i, result.shape(), source));
    }
    for (const std::string& warning : files.finish()) engine_.observer().warn(warning);
  }

 private:
  data::Raster unstandardised(const data::Raster& image) const {
    const int64_t channels = image.channels();
    return data::mapped(image, channels, [this, channels](const float* from, float* to, int64_t pixels) {
      const auto pick = [](const std::vector<float>& values, int64_t channel, float otherwise) {
        return values.empty() ? otherwise : values[channel % values.size()];
      };
      for (int64_t i = 0; i < pixels * channels; ++i) {
        to[i] = from[i] * pick(preparation_.std, i % channels, 1) + pick(preparation_.mean, i % channels, 0);
      }
    });
  }

  void keep_unpadded(const std::vector<data::Raster>& images) {
    for (const data::Raster& image : images) {
      if (image.shape() != images.front().shape()) fail("the inputs differ in size. Optimize them one at a time.");
    }
    unpadded_ = data::stacked(images);
  }

  void load_with_targets(const OptimizeOptions& options, const std::vector<int64_t>& all) {
    const Examples examples = open_examples(engine_, options.input, options.targets, options.further_inputs,
                                            dataset_options(engine_, options.data, options.objective.loss));
    if (examples.pairs.size() != std::ssize(all))
      fail("'{}' and its targets must be apart, and all paired.", options.input.string());
    std::vector<data::Sample> samples;
    std::vector<data::Raster> images;
    for (const int64_t i : all) images.push_back(samples.emplace_back(examples.pairs.sample(i)).input);
    keep_unpadded(images);
    batch_ = make_batch(engine_, samples, further_samples(examples.further, all));
  }

  void load_without_targets(const OptimizeOptions& options, const std::vector<int64_t>& all) {
    std::vector<std::string> names;
    std::vector<data::Raster> images;
    for (const data::Item& item : items_) {
      names.push_back(item.stem());
      images.push_back(data::prepare(item.open(), preparation_));
    }
    keep_unpadded(images);
    const auto further = open_further_inputs(engine_.model(), options.further_inputs, names, options.data.images);
    const Frame frame = frame_to_train_in(engine_, images.front().extent());
    batch_ = {
        stack_inputs(engine_.model(), images, further_samples(further, all), std::vector(all.size(), frame.input))};
  }

  Engine& engine_;
  data::Preparation preparation_;
  data::ImageSet items_;
  float loss_scale_;
  data::Raster unpadded_;
  Batch batch_;
  Step step_;
};

// SGD and Adam, by the arithmetic that the devices use on weights.
class ElementwiseDescent {
 public:
  ElementwiseDescent(const OptimizerOptions& options, const Shape& shape)
      : rule_(rule_of(options)),
        clip_norm_(options.clip_norm),
        first_(rule_.slots() > 0 ? shape : Shape{}),
        second_(rule_.slots() > 1 ? shape : Shape{}) {}

  void step(Tensor& point, const Tensor& gradient, double rate) {
    const std::span<const float> slopes = gradient.floats();
    double scale = 1;
    if (clip_norm_ > 0) {
      scale = std::min(
          clip_norm_ / (std::sqrt(std::inner_product(slopes.begin(), slopes.end(), slopes.begin(), 0.0)) + 1e-6), 1.0);
    }
    const UpdateStep step(rule_, rate, scale, ++steps_);
    const std::span<float> values = point.floats();
    const std::span<float> first = first_.floats();
    const std::span<float> second = second_.floats();
    for (size_t i = 0; i < values.size(); ++i) {
      update_element(rule_, step, slopes[i], values[i], first[rule_.slots() > 0 ? i : 0],
                     second[rule_.slots() > 1 ? i : 0]);
    }
  }

 private:
  UpdateRule rule_;
  double clip_norm_;
  Tensor first_;
  Tensor second_;
  int64_t steps_ = 0;
};

void validate(const OptimizeOptions& options, Engine& engine) {
  validate(options.optimizer);
  validate(options.schedule);
  if (options.steps < 1 || options.history < 1) fail("--steps and --history must be at least 1.");
  if (options.targets.empty() && !options.objective.loss.terms.empty()) fail("--loss needs --targets to compare with.");
  if (engine.backend().devices().back().rank != 0)
    fail("optimize runs in one process. Start it without mpirun or srun.");
}

}  // namespace

OptimizeResult optimize(Engine& engine, const OptimizeOptions& options) {
  validate(options, engine);
  const data::ImageSet items = open_items(engine.model(), {options.input});
  std::vector<std::filesystem::path> other_inputs = options.other_inputs;
  other_inputs.push_back(options.targets);
  for (const auto& [name, path] : options.further_inputs) other_inputs.push_back(path);
  const auto open_files = [&] {
    return make_result_files(items, engine.model().inputs().front(), options.out,
                             {.rendering = data::Rendering::values, .logits = false}, other_inputs);
  };
  open_files();  // A wrong --out is an error now, not after the last step.

  InputProblem problem(engine, items, options);
  Tensor point = problem.first_point();
  const bool uses_lbfgs = options.optimizer.kind == OptimizerKind::lbfgs;
  Lbfgs lbfgs([&](const Tensor& trial) { return problem.at(trial); }, options.history);
  ElementwiseDescent descent(options.optimizer, uses_lbfgs ? Shape{} : point.shape());
  OptimizeResult result{.plan = problem.plan()};
  std::vector<double> seconds;
  LossAndGradient here;
  Plateau plateau;
  while (result.steps < options.steps && !engine.agrees_to_stop()) {
    const auto began = std::chrono::steady_clock::now();
    if (result.steps == 0 || !uses_lbfgs) here = problem.at(point);
    result.loss = here.loss;
    if (!std::isfinite(here.loss) || !is_finite(here.gradient)) {
      fail("the loss or its gradient is not finite at step {}. Try a lower --lr.", result.steps + 1);
    }
    const double rate = learning_rate(options.schedule, {result.steps, options.steps, result.steps, plateau.cuts});
    plateau.observe(here.loss, options.schedule.patience);
    if (!uses_lbfgs) {
      descent.step(point, here.gradient, rate);
    } else if (!lbfgs.step(point, here, rate)) {
      engine.observer().note(text("L-BFGS has converged: no step lowers the loss after {}", result.steps));
      break;
    }
    seconds.push_back(std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count());
    engine.observer().step_ended({++result.steps, 1, result.loss, rate, point.shape().front(), seconds.back()});
    if (options.checkpoint_every > 0 && result.steps % options.checkpoint_every == 0)
      problem.write(point, *open_files());
  }
  problem.write(point, *open_files());
  result.step_seconds = median(seconds);
  return result;
}

}  // namespace ortrain
