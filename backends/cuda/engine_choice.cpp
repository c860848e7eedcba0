#include "backends/cuda/engine_choice.h"

#include <cudnn_graph.h>

#include <algorithm>
#include <array>
#include <iterator>
#include <numeric>
#include <sstream>

#include "runtime/user_cache.h"

namespace ortrain::cuda {
namespace {

constexpr const char* kCacheKind = "cudnn-engines-v1";
constexpr int kForVaryingBits = 4;

// A permutation of 0 to count - 1, or nothing if none is stored.
std::vector<int> cached_ranking(const std::string& key, size_t count) {
  std::istringstream stored(read_from_cache(kCacheKind, key));
  std::vector<int> order{std::istream_iterator<int>(stored), std::istream_iterator<int>()};
  std::vector<int> all(count);
  std::iota(all.begin(), all.end(), 0);
  return std::ranges::is_permutation(order, all) ? order : std::vector<int>{};
}

// Engines with known faults that a trial would not find, or would not survive. In every release of cuDNN that we take.
struct BarredEngine {
  int capability;
  std::optional<ConvolutionProblem::Pass> pass;  // None for all.
  int64_t engine;
  bool only_varies;  // Its results are right, but its bits differ from run to run with no note of that.
};

constexpr std::array kBarredEngines{
    BarredEngine{86, ConvolutionProblem::Pass::forward, 5, true},  // PyTorch's issue 188318
    BarredEngine{120, std::nullopt, 58, false},                    // PyTorch's issue 191701: illegal addresses
    BarredEngine{120, std::nullopt, 63, false},
};

// A weight's gradient that is summed in parts, with no room to keep them in f32, rounds after each. No note says so.
bool rounds_parts(const ConvolutionProblem& problem, const ConvolutionPlan& plan) {
  return problem.pass == ConvolutionProblem::Pass::weight_gradient && problem.dtype != DType::f32 && plan.splits > 1 &&
         plan.workspace_bytes < TensorType{problem.weight, DType::f32}.bytes();
}

void cache_ranking(const std::string& key, const std::vector<int>& order) {
  std::string content;
  for (const int i : order) content += text("{} ", i);
  write_to_cache(kCacheKind, key, content);
}

}  // namespace

EngineChooser::EngineChooser(std::shared_ptr<Devices> devices, int device, const BackendOptions& options,
                             EngineVerdicts& verdicts)
    : devices_(std::move(devices)),
      device_(device),
      gpu_(devices_->gpus.at(device)),
      options_(options),
      verdicts_(verdicts),
      fingerprint_(gpu_.info(options.precision).fingerprint) {
  if (gpu_.is_described()) {
    target_.description = describe_to_cudnn(gpu_);
  } else {
    stream_ = std::make_unique<CudaStream>(devices_, device);
    target_.handle = on_gpu(gpu_, [&] { return stream_->cudnn(); });
  }
}

// With f32 operands, tensor cores mean TF32.
bool EngineChooser::allows(const EngineCandidate& candidate, const ConvolutionProblem& problem) const {
  for (const BarredEngine& barred : kBarredEngines) {
    const bool applies = barred.capability == gpu_.capability && barred.engine == candidate.engine &&
                         barred.pass.value_or(problem.pass) == problem.pass;
    if (applies && !(barred.only_varies && options_.nondeterministic)) return false;
  }
  if (candidate.narrows_inputs || candidate.compiled_at_run_time) return false;
  if (candidate.transforms && options_.direct_convolutions) return false;
  return !(candidate.tensor_cores && problem.dtype == DType::f32 && options_.precision == Precision::fp32);
}

// Repeatable bits matter most, then speed, then the last digits of a sum. For grouped layers cuDNN's own choice is
// faster than one with tensor cores.
int EngineChooser::demerits(const EngineCandidate& candidate, bool is_grouped) const {
  return (candidate.deterministic || options_.nondeterministic ? 0 : kForVaryingBits) +
         (candidate.tensor_cores || is_grouped ? 0 : 2) + (candidate.narrows_sums ? 1 : 0);
}

bool EngineChooser::plan_another(const ConvolutionProblem& problem, Shortlist& list) const {
  while (!list.untried.empty()) {
    const std::optional<ConvolutionPlan> plan = make_plan(target_, list.untried.back());
    list.untried.pop_back();
    if (!plan || (stream_ && verdicts_.is_barred(fingerprint_, problem, plan->engine))) continue;
    if (rounds_parts(problem, *plan)) {
      list.rounding_parts.push_back(*plan);
      continue;
    }
    list.plans.push_back(*plan);
    return true;
  }
  if (!list.plans.empty()) return false;
  list.plans = std::exchange(list.rounding_parts, {});
  return !list.plans.empty();
}

// The candidates with the fewest demerits of which at least one works, in cuDNN's order.
EngineChooser::Shortlist EngineChooser::shortlist(const ConvolutionProblem& problem) const {
  const bool is_grouped = problem.dense.back() != problem.weight.back();
  std::map<int, Shortlist> by_demerits;
  for (const bool fallbacks : {false, true}) {
    for (const EngineCandidate& candidate : list_engines(target_, problem, fallbacks)) {
      if (!allows(candidate, problem)) continue;
      std::vector<EngineCandidate>& untried = by_demerits[demerits(candidate, is_grouped)].untried;
      untried.insert(untried.begin(), candidate);
    }
    for (auto& [count, list] : by_demerits) {
      if ((fallbacks || count < kForVaryingBits) && plan_another(problem, list)) return list;
    }
  }
  fail("cuDNN has no sound engine on the {} for this convolution ({}). Try --precision fp32, or --devices cpu:0.",
       gpu_.model, problem.to_string());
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
  while (list.plans.size() < kTimedCandidates && plan_another(problem, list)) {
  }
  if (list.plans.size() == 1) return;
  Shape engines;
  for (const ConvolutionPlan& plan : list.plans) engines.push_back(plan.engine);
  const std::string key =
      text("{}; cuDNN {}; {}; engines {}", gpu_.model, cudnnGetVersion(), problem.to_string(), to_string(engines));
  std::vector<int> order = cached_ranking(key, list.plans.size());
  if (order.empty()) {
    // Timing takes memory outside the arena. Where a resident arena leaves none, cuDNN's own order stands.
    const int64_t largest = std::ranges::max(list.plans, {}, &ConvolutionPlan::workspace_bytes).workspace_bytes;
    if (!has_room_for(problem, std::min(largest, kMostEngineWorkspace))) return;
    order = rank_by_time(problem, list.plans);
    cache_ranking(key, order);
  }
  std::vector<ConvolutionPlan> ranked;
  for (const int i : order) ranked.push_back(list.plans[i]);
  list.plans = std::move(ranked);
}

ConvolutionPlan EngineChooser::choose(const ConvolutionProblem& problem, int64_t workspace_limit, bool is_last_resort) {
  if (std::exchange(bars_heeded_, verdicts_.bars()) != verdicts_.bars()) known_.clear();
  std::optional<CurrentGpu> current;
  if (stream_) current.emplace(gpu_);
  const std::string key = problem.to_string();
  const int64_t limit = std::min(workspace_limit, kMostEngineWorkspace);
  const auto found = known_.find(key);
  if (found == known_.end() || (found->second.is_cut_short && found->second.plans[0].workspace_bytes > limit)) {
    Shortlist list = shortlist(problem);
    if (options_.autotune && stream_) tune(problem, list);
    // The other candidates take much memory, and a plan in tiles has thousands of problems.
    if (list.plans[0].workspace_bytes <= limit) list = {.plans = {list.plans[0]}, .is_cut_short = true};
    known_[key] = std::move(list);
  }
  Shortlist& list = known_[key];
  size_t smallest = 0;
  for (size_t i = 0; i < list.plans.size() || plan_another(problem, list); ++i) {
    const ConvolutionPlan& plan = list.plans[i];
    if (i > 0 && plan.is_generic() && !is_last_resort) continue;
    if (plan.workspace_bytes <= limit) return plan;
    if (plan.workspace_bytes < list.plans[smallest].workspace_bytes) smallest = i;
  }
  return list.plans[smallest];
}

bool EngineChooser::pass(const std::vector<EngineChoice>& choices) {
  return std::ranges::all_of(
      choices, [&](const EngineChoice& choice) { return verdicts_.passes(fingerprint_, choice, *stream_); });
}

}  // namespace ortrain::cuda
