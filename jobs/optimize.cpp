// Descent on a model's input. The devices give the gradient, split and budgeted as any step is. The image and the
// optimiser stay on the host, so that no device has to hold all of either.
#include <chrono>
#include <cmath>
#include <numeric>

#include "jobs/answers/json_output.h"
#include "jobs/commands.h"
#include "jobs/result_files.h"
#include "training/feed/batch.h"
#include "training/step/finite.h"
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
  InputProblem(Engine& engine, data::ImageSet items, const Recipe& recipe)
      : engine_(engine),
        preparation_(preparation_for(engine.model(), recipe.data.images)),
        items_(std::move(items)),
        objective_(recipe.objective),
        loss_scale_(engine.backend().options().precision == Precision::fp16 ? 65536 : 1) {
    std::vector<int64_t> all(items_.size());
    std::iota(all.begin(), all.end(), 0);
    if (recipe.masks.empty()) {
      load_without_targets(recipe, all);
    } else {
      load_with_targets(recipe, all);
    }
    step_ = engine.compile(input_gradient_graph(engine.model(), batch_.shape(), objective_));
  }

  const Plan& plan() const { return step_.plan; }
  const Shape& shape() const { return unpadded_.shape(); }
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
      const data::Raster result = data::restored(data::slice(view_of(point), i), source, preparation_);
      data::write_all(result, *files.open(i, result.shape(), source));
    }
    for (const std::string& warning : files.finish()) engine_.observer().warn(warning);
  }

 private:
  void keep_unpadded(const std::vector<data::Raster>& images) {
    for (const data::Raster& image : images) {
      if (image.shape() != images.front().shape()) fail("the inputs differ in size. Optimize them one at a time.");
    }
    unpadded_ = data::stacked(images);
  }

  void load_with_targets(const Recipe& recipe, const std::vector<int64_t>& all) {
    const Examples examples =
        DataOpener(engine_, recipe).open({}, recipe.images, recipe.masks, recipe.further).examples;
    if (examples.pairs.size() != std::ssize(all))
      fail("'{}' and its targets must be apart, and all paired.", recipe.images.string());
    settle_task(objective_.loss, examples.pairs, engine_.observer());
    std::vector<data::Sample> samples;
    std::vector<data::Raster> images;
    for (const int64_t i : all) images.push_back(samples.emplace_back(examples.pairs.sample(i)).input);
    keep_unpadded(images);
    batch_ = make_batch(engine_.geometry(), samples, examples.shared);
  }

  void load_without_targets(const Recipe& recipe, const std::vector<int64_t>& all) {
    const PlainInputs inputs(engine_.model(), items_, recipe.further, recipe.data.images);
    std::vector<data::Sample> samples;
    std::vector<data::Raster> images;
    for (const int64_t i : all) images.push_back(samples.emplace_back(inputs.sample(i, items_[i].open())).input);
    keep_unpadded(images);
    const Frame frame = frame_to_train_in(engine_.geometry(), images.front().extent());
    batch_ = {stack_inputs(engine_.model(), samples, inputs.shared(), std::vector(all.size(), frame.input))};
  }

  Engine& engine_;
  data::Preparation preparation_;
  data::ImageSet items_;
  Objective objective_;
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

void validate(const Recipe& recipe, const Engine& engine) {
  validate(recipe.optimizer);
  validate(recipe.schedule);
  if (recipe.steps < 1 || recipe.history < 1) fail("--steps and --history must be at least 1.");
  if (!engine.is_alone()) fail("optimize runs in one process. Start it without mpirun or srun.");
}

class Descent final : public Job {
 public:
  Descent(Recipe recipe, Engine& engine)
      : recipe_(std::move(recipe)),
        engine_(engine),
        items_(data::open_images(recipe_.images, layout_for(engine.model(), recipe_.data.images))) {
    open_files();  // A wrong --out is an error now, not after the last step.
    demands_.add(problem_.emplace(engine, items_, recipe_).plan());
    demands_.require_fit();
  }

  int64_t memory() const override {
    // The point, two gradients, and the optimiser's own.
    const int64_t copies = 3 + (uses_lbfgs() ? 2 * recipe_.history + 3 : rule_of(recipe_.optimizer).slots());
    return demands_.peak_bytes(engine_, copies * TensorType{problem_->shape()}.bytes());
  }

  Answer run() override {
    Observer& observer = engine_.observer();
    const int64_t total = *recipe_.steps;
    observer.expect_steps(total);
    Tensor point = problem_->first_point();
    Lbfgs lbfgs([&](const Tensor& trial) { return problem_->at(trial); }, recipe_.history);
    ElementwiseDescent descent(recipe_.optimizer, uses_lbfgs() ? Shape{} : point.shape());
    std::vector<double> seconds;
    LossAndGradient here;
    Plateau plateau;
    int64_t step = 0;
    double loss = 0;  // Of the last step, before its update.
    while (step < total && !observer.wants_stop()) {
      const auto began = std::chrono::steady_clock::now();
      if (step == 0 || !uses_lbfgs()) here = problem_->at(point);
      loss = here.loss;
      if (!std::isfinite(loss) || !is_finite(here.gradient))
        fail("the loss or its gradient is not finite at step {}. Try a lower --lr.", step + 1);
      const double rate = learning_rate(recipe_.schedule, {step, total, step, plateau.cuts});
      plateau.observe(loss, recipe_.schedule.patience);
      if (!uses_lbfgs()) {
        descent.step(point, here.gradient, rate);
      } else if (!lbfgs.step(point, here, rate)) {
        observer.note(text("L-BFGS has converged: no step lowers the loss after {}", step));
        break;
      }
      seconds.push_back(std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count());
      observer.step_ended({++step, 1, loss, rate, point.shape().front(), seconds.back()});
      if (recipe_.checkpoint_every > 0 && step % recipe_.checkpoint_every == 0) write(point);
    }
    write(point);
    const Plan& plan = problem_->plan();
    return {
        .json = descent_json(step, loss, median(seconds), plan),
        .lines = {text("{}: loss {:.6g} at step {}, on {}", recipe_.out.string(), loss, step, format_devices(plan))},
        .measures = {{"steps", static_cast<double>(step)}, {"loss", loss}},
        .interrupted = observer.wants_stop()};
  }

 private:
  bool uses_lbfgs() const { return recipe_.optimizer.kind == OptimizerKind::lbfgs; }

  std::unique_ptr<Destination> open_files() const {
    return make_result_files(items_, engine_.model().inputs().front(), recipe_,
                             {.rendering = data::Rendering::values, .logits = false, .may_clamp = true});
  }

  void write(const Tensor& point) {
    if (!is_finite(point)) fail("the input is no longer finite. Try a lower --lr.");
    problem_->write(point, *open_files());
  }

  Recipe recipe_;
  Engine& engine_;
  data::ImageSet items_;
  std::optional<InputProblem> problem_;
};

}  // namespace

std::unique_ptr<Job> prepare_descent(Recipe recipe, Engine& engine) {
  recipe.schedule.rate = recipe.input_rate.value_or(recipe.optimizer.kind == OptimizerKind::lbfgs ? 1 : 0.01);
  validate(recipe, engine);
  return std::make_unique<Descent>(std::move(recipe), engine);
}

}  // namespace ortrain
