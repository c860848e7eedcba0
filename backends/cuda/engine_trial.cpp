#include "backends/cuda/engine_trial.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <cstring>

#include "runtime/random.h"
#include "runtime/units.h"
#include "runtime/user_cache.h"

namespace ortrain::cuda {
namespace {

using Pass = ConvolutionProblem::Pass;
using Triple = std::array<int64_t, 3>;

constexpr const char* kCacheKind = "cudnn-verdicts-v1";
constexpr const char* kBarred = "barred";

// A tensor on the GPU that repeats a table of a prime length, so that the host knows each element without holding any.
// Every type holds the values exactly.
class TrialTensor {
 public:
  TrialTensor(const Shape& shape, DType dtype, int64_t period, CudaStream& stream)
      : size(element_count(shape)),
        channels(shape.back()),
        dtype_(dtype),
        stream_(stream),
        memory_(allocate_on(stream.gpu(), size * size_of(dtype))) {
    std::copy(shape.begin() + 1, shape.end() - 1, extents.end() - (std::ssize(shape) - 2));
    for (int64_t i = 0; i < std::min(period, size); ++i)
      table_.push_back(std::round(128 * uniform(period, i) - 64) / 64);
    const Tensor first = Tensor({std::ssize(table_)}, table_).converted(dtype);
    const Memory pinned = allocate_pinned(stream.gpu(), first.bytes());
    std::memcpy(pinned.get(), first.data(), first.bytes());
    stream.copy(data(), stream.device(), pinned.get(), kHost, first.bytes());
    const int64_t bytes = size * size_of(dtype);
    for (int64_t done = first.bytes(); done < bytes; done *= 2) {
      stream.copy(data() + done, stream.device(), data(), stream.device(), std::min(done, bytes - done));
    }
    stream.synchronize();
  }

  std::byte* data() const { return memory_.get(); }
  double given(int64_t index) const { return table_[index % table_.size()]; }

  int64_t index(int64_t outer, const Triple& at, int64_t channel) const {
    return (((outer * extents[0] + at[0]) * extents[1] + at[1]) * extents[2] + at[2]) * channels + channel;
  }

  struct Place {
    int64_t outer;
    Triple at;
    int64_t channel;
  };
  Place place(int64_t index) const {
    const int64_t pixel = index / channels;
    const int64_t row = pixel / extents[2];
    return {row / extents[1] / extents[0],
            {row / extents[1] % extents[0], row % extents[1], pixel % extents[2]},
            index % channels};
  }

  // As they are on the GPU now.
  Tensor read(const std::vector<int64_t>& indices) const {
    Tensor values({std::ssize(indices)}, dtype_);
    const int64_t bytes = size_of(dtype_);
    const Memory pinned = allocate_pinned(stream_.gpu(), values.bytes());
    for (size_t i = 0; i < indices.size(); ++i) {
      stream_.copy(pinned.get() + i * bytes, kHost, data() + indices[i] * bytes, stream_.device(), bytes);
    }
    stream_.synchronize();
    std::memcpy(values.data(), pinned.get(), values.bytes());
    return values;
  }

  int64_t size;
  int64_t channels;
  Triple extents{1, 1, 1};

 private:
  DType dtype_;
  CudaStream& stream_;
  Memory memory_;
  std::vector<float> table_;
};

template <typename Visit>
void for_each_position(const Triple& extents, const Visit& visit) {
  for (Triple at{}; at[0] < extents[0]; ++at[0]) {
    for (at[1] = 0; at[1] < extents[1]; ++at[1]) {
      for (at[2] = 0; at[2] < extents[2]; ++at[2]) visit(at);
    }
  }
}

class Trial {
 public:
  Trial(const ConvolutionProblem& problem, CudaStream& stream)
      : problem_(problem),
        stream_(stream),
        x_(problem.dense, problem.dtype, 65521, stream),
        w_(problem.weight, problem.dtype, 65519, stream),
        y_(problem.strided, problem.dtype, 65497, stream),
        filters_per_group_(y_.channels / (x_.channels / w_.channels)) {
    const auto rank = std::ssize(problem.stride);
    std::ranges::copy(problem.stride, stride_.end() - rank);
    std::ranges::copy(problem.dilation, dilation_.end() - rank);
    std::ranges::copy(problem.pad_before, pad_.end() - rank);
  }

  bool passes(const ConvolutionPlan& plan, void* workspace) const {
    plan.execute(stream_, x_.data(), w_.data(), y_.data(), workspace);
    const TrialTensor& result = *std::array{&y_, &x_, &w_}[static_cast<int>(problem_.pass)];
    const std::vector<int64_t> indices = samples_of(result);
    const Tensor got = result.read(indices);
    // Of the value and of what so many terms usually add up to: far above rounding, and far below a wrong operand.
    const double tolerance = problem_.dtype == DType::f32 ? 0.02 : 0.05;
    for (size_t i = 0; i < indices.size(); ++i) {
      const auto [sum, terms] = sum_for(result.place(indices[i]));
      const double expected = sum + (problem_.accumulate ? result.given(indices[i]) : 0);
      const double scale = std::abs(expected) + std::sqrt(static_cast<double>(terms + 1)) / 3;
      if (!(std::abs(got.at(static_cast<int64_t>(i)) - expected) <= tolerance * scale)) return false;
    }
    return true;
  }

 private:
  struct Sum {
    double value = 0;
    int64_t terms = 0;
  };

  // Both ends, and random places. A weight's gradient has a term for every pixel, and so gets fewer.
  std::vector<int64_t> samples_of(const TrialTensor& result) const {
    const int64_t terms = problem_.pass == Pass::weight_gradient ? y_.size / y_.channels : 1;
    const int64_t count = std::clamp<int64_t>((int64_t{1} << 26) / terms, 8, 256);
    std::vector<int64_t> indices{0, result.size - 1};
    while (std::ssize(indices) < count)
      indices.push_back(static_cast<int64_t>(subkey(1, indices.size()) % result.size));
    return indices;
  }

  // The position of x that a tap meets at a position of y, unless that is padding.
  std::optional<Triple> met(const Triple& position, const Triple& tap) const {
    Triple at{};
    for (int axis = 0; axis < 3; ++axis) {
      at[axis] = position[axis] * stride_[axis] - pad_[axis] + tap[axis] * dilation_[axis];
      if (at[axis] < 0 || at[axis] >= x_.extents[axis]) return std::nullopt;
    }
    return at;
  }

  // The position of y at which a tap meets a position of x, if there is one.
  std::optional<Triple> meeting(const Triple& at, const Triple& tap) const {
    Triple position{};
    for (int axis = 0; axis < 3; ++axis) {
      const int64_t distance = at[axis] + pad_[axis] - tap[axis] * dilation_[axis];
      position[axis] = distance / stride_[axis];
      if (distance < 0 || distance % stride_[axis] != 0 || position[axis] >= y_.extents[axis]) return std::nullopt;
    }
    return position;
  }

  Sum sum_for(const TrialTensor::Place& place) const {
    Sum sum;
    const auto add = [&](double a, double b) { sum = {sum.value + a * b, sum.terms + 1}; };
    if (problem_.pass == Pass::forward) {
      const int64_t first = place.channel / filters_per_group_ * w_.channels;
      for_each_position(w_.extents, [&](const Triple& tap) {
        const std::optional<Triple> at = met(place.at, tap);
        for (int64_t c = 0; at && c < w_.channels; ++c)
          add(x_.given(x_.index(place.outer, *at, first + c)), w_.given(w_.index(place.channel, tap, c)));
      });
    } else if (problem_.pass == Pass::input_gradient) {
      const int64_t first = place.channel / w_.channels * filters_per_group_;
      for_each_position(w_.extents, [&](const Triple& tap) {
        const std::optional<Triple> at = meeting(place.at, tap);
        for (int64_t k = first; at && k < first + filters_per_group_; ++k)
          add(y_.given(y_.index(place.outer, *at, k)), w_.given(w_.index(k, tap, place.channel % w_.channels)));
      });
    } else {
      const int64_t channel = place.outer / filters_per_group_ * w_.channels + place.channel;
      for (int64_t sample = 0; sample < problem_.strided.front(); ++sample) {
        for_each_position(y_.extents, [&](const Triple& position) {
          if (const std::optional<Triple> at = met(position, place.at))
            add(x_.given(x_.index(sample, *at, channel)), y_.given(y_.index(sample, position, place.outer)));
        });
      }
    }
    return sum;
  }

  const ConvolutionProblem& problem_;
  CudaStream& stream_;
  TrialTensor x_;
  TrialTensor w_;
  TrialTensor y_;
  int64_t filters_per_group_;
  Triple stride_{1, 1, 1};
  Triple dilation_{1, 1, 1};
  Triple pad_{};
};

std::string key_of(const std::string& fingerprint, const ConvolutionProblem& problem, int64_t engine) {
  return text("{}; {}; engine {}", fingerprint, problem.to_string(), engine);
}

}  // namespace

bool has_room_for(const ConvolutionProblem& problem, int64_t workspace_bytes) {
  constexpr int64_t kForTheEnginesCode = 256 * kMiB;
  int64_t bytes = workspace_bytes + kForTheEnginesCode;
  for (const Shape& shape : {problem.dense, problem.weight, problem.strided})
    bytes += TensorType{shape, problem.dtype}.bytes();
  size_t free = 0;
  size_t total = 0;
  require(cudaMemGetInfo(&free, &total), "asking for its free memory");
  return bytes <= static_cast<int64_t>(free);
}

std::string& EngineVerdicts::verdict(const std::string& key) {
  const auto [entry, is_new] = verdicts_.try_emplace(key);
  if (is_new) entry->second = read_from_cache(kCacheKind, key);
  return entry->second;
}

bool EngineVerdicts::is_barred(const std::string& fingerprint, const ConvolutionProblem& problem, int64_t engine) {
  return verdict(key_of(fingerprint, problem, engine)) == kBarred;
}

bool EngineVerdicts::passes(const std::string& fingerprint, const EngineChoice& choice, CudaStream& stream) {
  const auto& [problem, plan] = choice;
  const std::string key = key_of(fingerprint, problem, plan.engine);
  const std::string sound = "sound with the knobs" + plan.knobs;
  std::string& known = verdict(key);
  if (known == kBarred || known == sound) return known == sound;
  const CurrentGpu current(stream.gpu(), "the trial of an engine");
  if (!has_room_for(problem, plan.workspace_bytes)) return true;

  const Trial trial(problem, stream);
  const Memory workspace = allocate_on(stream.gpu(), plan.workspace_bytes);
  std::string fault;
  try {
    if (!trial.passes(plan, workspace.get())) fault = "it gives wrong results";
  } catch (const Error& error) {
    // If the GPU has now failed for good, the next start at least does without the engine.
    fault = error.what();
  }
  known = fault.empty() ? sound : kBarred;
  write_to_cache(kCacheKind, key, known);
  if (fault.empty()) return true;
  ++bars_;
  std::fputs(text("warning: {}: cuDNN's engine {} is barred from the {}: {}.\n", stream.gpu().name, plan.engine,
                  problem.to_string(), fault)
                 .c_str(),
             stderr);
  return false;
}

}  // namespace ortrain::cuda
