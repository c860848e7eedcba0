#include "backends/cuda/engine_choice.h"

#include <cudnn_graph.h>

#include <algorithm>
#include <iterator>
#include <numeric>
#include <sstream>

#include "runtime/user_cache.h"

namespace ortrain::cuda {
namespace {

constexpr const char* kCacheKind = "cudnn-engines-v1";

// A permutation of 0 to count - 1, or nothing if none is stored.
std::vector<int> cached_ranking(const std::string& key, size_t count) {
  std::istringstream stored(read_from_cache(kCacheKind, key));
  std::vector<int> order{std::istream_iterator<int>(stored), std::istream_iterator<int>()};
  std::vector<int> all(count);
  std::iota(all.begin(), all.end(), 0);
  return std::ranges::is_permutation(order, all) ? order : std::vector<int>{};
}

bool has_room_to_time(const ConvolutionProblem& problem, const std::vector<ConvolutionPlan>& plans) {
  constexpr int64_t kForTheEnginesCode = int64_t{256} << 20;
  int64_t bytes =
      std::min(kMostEngineWorkspace, std::ranges::max(plans, {}, &ConvolutionPlan::workspace_bytes).workspace_bytes);
  for (const Shape& shape : {problem.dense, problem.weight, problem.strided})
    bytes += TensorType{shape, problem.dtype}.bytes();
  size_t free = 0;
  size_t total = 0;
  require(cudaMemGetInfo(&free, &total), "asking for its free memory");
  return bytes + kForTheEnginesCode <= static_cast<int64_t>(free);
}

void cache_ranking(const std::string& key, const std::vector<int>& order) {
  std::string content;
  for (const int i : order) content += text("{} ", i);
  write_to_cache(kCacheKind, key, content);
}

}  // namespace

EngineChooser::EngineChooser(std::shared_ptr<Devices> devices, int device, const BackendOptions& options)
    : devices_(std::move(devices)), device_(device), gpu_(devices_->gpus.at(device)), options_(options) {
  if (gpu_.is_described()) {
    target_.description = describe_to_cudnn(gpu_);
  } else {
    stream_ = std::make_unique<CudaStream>(devices_, device);
    target_.handle = on_gpu(gpu_, [&] { return stream_->cudnn(); });
  }
}

// With f32 operands, tensor cores mean TF32.
bool EngineChooser::allows(const EngineCandidate& candidate, DType dtype) const {
  if (candidate.narrows_inputs || candidate.compiled_at_run_time) return false;
  if (candidate.transforms && options_.direct_convolutions) return false;
  return !(candidate.tensor_cores && dtype == DType::f32 && options_.precision == Precision::fp32);
}

// Repeatable bits matter most, then speed, then the last digits of a sum. For grouped layers cuDNN's own choice is
// faster than one with tensor cores.
int EngineChooser::demerits(const EngineCandidate& candidate, bool is_grouped) const {
  return (candidate.deterministic ? 0 : 4) + (candidate.tensor_cores || is_grouped ? 0 : 2) +
         (candidate.narrows_sums ? 1 : 0);
}

bool EngineChooser::plan_another(Shortlist& list) const {
  while (!list.untried.empty()) {
    const std::optional<ConvolutionPlan> plan = make_plan(target_, list.untried.back());
    list.untried.pop_back();
    if (plan) {
      list.plans.push_back(*plan);
      return true;
    }
  }
  return false;
}

// The candidates with the fewest demerits of which at least one works, in cuDNN's order.
EngineChooser::Shortlist EngineChooser::shortlist(const ConvolutionProblem& problem) const {
  const bool is_grouped = problem.dense.back() != problem.weight.back();
  std::map<int, Shortlist> by_demerits;
  for (const bool fallbacks : {false, true}) {
    for (const EngineCandidate& candidate : list_engines(target_, problem, fallbacks)) {
      if (!allows(candidate, problem.dtype)) continue;
      std::vector<EngineCandidate>& untried = by_demerits[demerits(candidate, is_grouped)].untried;
      untried.insert(untried.begin(), candidate);
    }
    for (auto& [count, list] : by_demerits) {
      const bool worth_taking =
          fallbacks || count < demerits({.tensor_cores = true, .deterministic = false}, is_grouped);
      if (worth_taking && plan_another(list)) return list;
    }
  }
  fail("cuDNN has no engine on the {} for this convolution ({}). Try --precision fp32, or --devices cpu:0.", gpu_.model,
       problem.to_string());
}

std::vector<int> EngineChooser::rank_by_time(const ConvolutionProblem& problem,
                                             const std::vector<ConvolutionPlan>& plans) {
  constexpr int kTimedRuns = 3;
  const auto zeros = [&](const Shape& shape) {
    const int64_t bytes = TensorType{shape, problem.dtype}.bytes();
    Memory memory = allocate_on(gpu_, bytes);
    require(cudaMemsetAsync(memory.get(), 0, bytes, stream_->handle()), "timing convolutions");
    return memory;
  };
  const Memory dense = zeros(problem.dense);
  const Memory weight = zeros(problem.weight);
  const Memory strided = zeros(problem.strided);
  CudaEvent begin(devices_, device_, true);
  CudaEvent end(devices_, device_, true);
  std::vector<double> seconds;
  for (const ConvolutionPlan& plan : plans) {
    if (plan.workspace_bytes > kMostEngineWorkspace) {
      seconds.push_back(std::numeric_limits<double>::infinity());
      continue;
    }
    const Memory workspace = allocate_on(gpu_, plan.workspace_bytes);
    for (int run = 0; run <= kTimedRuns; ++run) {
      plan.execute(*stream_, dense.get(), weight.get(), strided.get(), workspace.get());
      if (run == 0) stream_->record(begin);  // The first run loads the engine's code.
    }
    stream_->record(end);
    end.synchronize();
    seconds.push_back(end.seconds_since(begin));
  }
  std::vector<int> order(plans.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](int i) { return seconds[i]; });
  return order;
}

void EngineChooser::tune(const ConvolutionProblem& problem, Shortlist& list) {
  constexpr size_t kTimedCandidates = 10;
  while (list.plans.size() < kTimedCandidates && plan_another(list)) {
  }
  if (list.plans.size() == 1) return;
  Shape engines;
  for (const ConvolutionPlan& plan : list.plans) engines.push_back(plan.engine);
  const std::string key =
      text("{}; cuDNN {}; {}; engines {}", gpu_.model, cudnnGetVersion(), problem.to_string(), to_string(engines));
  std::vector<int> order = cached_ranking(key, list.plans.size());
  if (order.empty()) {
    // Timing takes memory outside the arena. Where a resident arena leaves none, cuDNN's own order stands.
    if (!has_room_to_time(problem, list.plans)) return;
    order = rank_by_time(problem, list.plans);
    cache_ranking(key, order);
  }
  std::vector<ConvolutionPlan> ranked;
  for (const int i : order) ranked.push_back(list.plans[i]);
  list.plans = std::move(ranked);
}

ConvolutionPlan EngineChooser::choose(const ConvolutionProblem& problem, int64_t workspace_limit) {
  if (stream_) make_current(gpu_);
  const std::string key = problem.to_string();
  if (!known_.contains(key)) {
    Shortlist list = shortlist(problem);
    if (options_.autotune && stream_) tune(problem, list);
    known_[key] = std::move(list);
  }
  Shortlist& list = known_[key];
  for (size_t i = 0; i < list.plans.size() || plan_another(list); ++i) {
    if (list.plans[i].workspace_bytes <= std::min(workspace_limit, kMostEngineWorkspace)) return list.plans[i];
  }
  return std::ranges::min(list.plans, {}, &ConvolutionPlan::workspace_bytes);
}

}  // namespace ortrain::cuda
