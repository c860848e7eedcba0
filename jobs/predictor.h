// Runs a model over images and delivers its first output by region.
#pragma once

#include "jobs/destination.h"
#include "jobs/sliding_window.h"
#include "jobs/usage.h"

namespace ortrain {

struct PredictionKind {
  std::optional<Loss> probabilities_of;  // With the loss that it has learnt, those in place of the output as it is.
  // Whether a model whose output is smaller than its input gets enough padding to predict every pixel.
  bool covers_images = true;
};

// All that it is given must outlive it. Of several processes only the first has a use for the destination.
class Predictor {
 public:
  // Plans its sizes at once, and adds them to the demands.
  Predictor(Engine& engine, const data::ImageSet& items, const Recipe& recipe, const Usage& usage, PredictionKind kind,
            Destination& destination, Demands& demands);

  void run();

 private:
  using Writers = std::vector<std::shared_ptr<data::Writer>>;

  // Items of one size.
  struct Group {
    std::vector<int64_t> indices;
    std::vector<data::Image> sources;
    std::vector<data::Sample> samples;

    Shape extent() const { return samples.front().input.extent(); }
  };

  struct InFlight {
    int64_t run = 0;
    Writers writers;
    int64_t items = 0;
  };

  Group load(const std::vector<int64_t>& indices) const;
  void require_in_range(const Group& group) const;
  Frame frame_for(const Group& group) const;
  Shape original_extent(const Group& group) const;
  SlidingWindow slider_for(const Group& group, size_t member) const;
  Batch batch_of(const Group& group, const Frame& frame) const;
  InferenceShape shape_of_run(const Group& group) const;
  std::shared_ptr<data::Writer> open_result(const Group& group, size_t member, const Shape& shape);
  InFlight start(const Group& group);
  InFlight start_common(const Step& step, const Batch& batch, const Shape& output);
  void slide_over(const Group& group);
  void finish(const Writers& writers, int64_t items);
  void retire();

  Engine& engine_;
  const data::ImageSet& items_;
  const Recipe& recipe_;
  const Usage& usage_;
  PredictionKind kind_;
  Destination& destination_;
  PlainInputs inputs_;
  StepCache<InferenceShape> steps_;
  std::vector<std::vector<int64_t>> groups_;

  std::optional<InFlight> earlier_;
  int64_t done_ = 0;
};

}  // namespace ortrain
