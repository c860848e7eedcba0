#include "backends/cuda/cudnn.h"

// cuDNN 9 deprecates the handle attributes, and yet they are how a plan is tied to a GPU that is there.
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

#include <cudnn_graph.h>
#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <map>

namespace ortrain::cuda {
namespace {

constexpr std::array<int64_t, 3> kTensorIds{'x', 'w', 'y'};

void require(cudnnStatus_t status, std::string_view action) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  std::array<char, 512> detail{};
  cudnnGetLastErrorString(detail.data(), detail.size());
  fail("cuDNN failed while {}: {}. {}", action, cudnnGetErrorString(status), detail.data());
}

// Fills in one descriptor.
class Builder {
 public:
  explicit Builder(cudnnBackendDescriptorType_t type) : held_(std::make_shared<Held>()) {
    require(cudnnBackendCreateDescriptor(type, &held_->raw), "making a descriptor");
  }

  template <typename T>
  Builder& set(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type, const T* values, size_t count) {
    require(
        cudnnBackendSetAttribute(held_->raw, name, type, static_cast<int64_t>(count), static_cast<const void*>(values)),
        "describing a convolution");
    return *this;
  }

  template <typename T>
  Builder& set(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type, T value) {
    return set(name, type, &value, 1);
  }

  Builder& set(cudnnBackendAttributeName_t name, const Shape& values) {
    return set(name, CUDNN_TYPE_INT64, values.data(), values.size());
  }

  Builder& set(cudnnBackendAttributeName_t name, const Descriptor& part) {
    return keep(part).set(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, part.get());
  }

  Builder& keep(const Descriptor& part) {
    held_->parts.push_back(part);
    return *this;
  }

  Descriptor unfinished() const { return {held_, held_->raw}; }
  cudnnStatus_t try_finish() const { return cudnnBackendFinalize(held_->raw); }
  Descriptor finish() const {
    require(try_finish(), "describing a convolution");
    return unfinished();
  }

 private:
  struct Held {
    ~Held() {
      if (raw != nullptr) cudnnBackendDestroyDescriptor(raw);
    }

    cudnnBackendDescriptor_t raw = nullptr;
    std::vector<Descriptor> parts;
  };

  std::shared_ptr<Held> held_;
};

// Reads into `values`, and gives how many there are.
int64_t get(const Descriptor& from, cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type, size_t room,
            void* values) {
  int64_t count = 0;
  require(cudnnBackendGetAttribute(from.get(), name, type, static_cast<int64_t>(room), &count, values),
          "asking about its engines");
  return count;
}

int64_t get_integer(const Descriptor& from, cudnnBackendAttributeName_t name) {
  int64_t value = 0;
  get(from, name, CUDNN_TYPE_INT64, 1, &value);
  return value;
}

template <typename Note>
std::vector<Note> get_notes(const Descriptor& engine, cudnnBackendAttributeName_t name,
                            cudnnBackendAttributeType_t type) {
  std::vector<Note> notes(32);
  notes.resize(std::min<size_t>(notes.size(), get(engine, name, type, notes.size(), notes.data())));
  return notes;
}

// cuDNN always lists the channels second; the strides say where they really are.
Shape channels_second(Shape values) {
  std::rotate(values.begin() + 1, values.end() - 1, values.end());
  return values;
}

Descriptor describe_tensor(const ConvolutionProblem& problem, const Shape& shape, int64_t id) {
  cudnnDataType_t type = CUDNN_DATA_FLOAT;
  if (problem.dtype != DType::f32) type = problem.dtype == DType::bf16 ? CUDNN_DATA_BFLOAT16 : CUDNN_DATA_HALF;
  return Builder(CUDNN_BACKEND_TENSOR_DESCRIPTOR)
      .set(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, type)
      .set(CUDNN_ATTR_TENSOR_DIMENSIONS, channels_second(shape))
      .set(CUDNN_ATTR_TENSOR_STRIDES, channels_second(packed_strides(shape)))
      .set(CUDNN_ATTR_TENSOR_UNIQUE_ID, Shape{id})
      .set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, Shape{problem.alignment})
      .finish();
}

Descriptor describe_window(const ConvolutionProblem& problem) {
  return Builder(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR)
      .set(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, CUDNN_DATA_FLOAT)
      .set(CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE, CUDNN_CROSS_CORRELATION)
      .set(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, Shape{std::ssize(problem.stride)})
      .set(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, problem.stride)
      .set(CUDNN_ATTR_CONVOLUTION_DILATIONS, problem.dilation)
      .set(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, problem.pad_before)
      .set(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, problem.pad_after)
      .finish();
}

struct OperationNames {
  cudnnBackendDescriptorType_t type;
  cudnnBackendAttributeName_t alpha, beta, window, dense, weight, strided;
};

// In the order of ConvolutionProblem::Pass.
constexpr std::array<OperationNames, 3> kOperations{{
    {CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA,
     CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC,
     CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W,
     CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y},
    {CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY},
    {CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY},
}};

Descriptor describe_graph(const CudnnTarget& target, const ConvolutionProblem& problem) {
  const OperationNames& names = kOperations[static_cast<int>(problem.pass)];
  const Descriptor operation = Builder(names.type)
                                   .set(names.alpha, CUDNN_TYPE_FLOAT, 1.0F)
                                   .set(names.beta, CUDNN_TYPE_FLOAT, problem.accumulate ? 1.0F : 0.0F)
                                   .set(names.window, describe_window(problem))
                                   .set(names.dense, describe_tensor(problem, problem.dense, kTensorIds[0]))
                                   .set(names.weight, describe_tensor(problem, problem.weight, kTensorIds[1]))
                                   .set(names.strided, describe_tensor(problem, problem.strided, kTensorIds[2]))
                                   .finish();
  Builder graph(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR);
  if (target.handle != nullptr) graph.set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, target.handle);
  return graph.set(CUDNN_ATTR_OPERATIONGRAPH_OPS, operation).finish();
}

EngineCandidate examine(const Descriptor& configuration) {
  const Descriptor engine = Builder(CUDNN_BACKEND_ENGINE_DESCRIPTOR).unfinished();
  void* raw = engine.get();
  get(configuration, CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, static_cast<void*>(&raw));
  const auto numerical =
      get_notes<cudnnBackendNumericalNote_t>(engine, CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE);
  const auto behaviour =
      get_notes<cudnnBackendBehaviorNote_t>(engine, CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE, CUDNN_TYPE_BEHAVIOR_NOTE);
  const auto noted = [&](cudnnBackendNumericalNote_t note) { return std::ranges::count(numerical, note) > 0; };
  return {.configuration = configuration,
          .engine = get_integer(engine, CUDNN_ATTR_ENGINE_GLOBAL_INDEX),
          .tensor_cores = noted(CUDNN_NUMERICAL_NOTE_TENSOR_CORE),
          .deterministic = !noted(CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC),
          .narrows_inputs = noted(CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS),
          .narrows_sums = noted(CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION),
          .transforms = noted(CUDNN_NUMERICAL_NOTE_WINOGRAD) || noted(CUDNN_NUMERICAL_NOTE_FFT),
          .compiled_at_run_time = std::ranges::count(behaviour, CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION) > 0};
}

std::map<cudnnBackendKnobType_t, int64_t> knobs_of(const Descriptor& configuration) {
  std::vector<Descriptor> choices;
  std::vector<void*> raw;
  for (int i = 0; i < CUDNN_KNOB_TYPE_COUNTS; ++i) {
    raw.push_back(choices.emplace_back(Builder(CUDNN_BACKEND_KNOB_CHOICE_DESCRIPTOR).unfinished()).get());
  }
  choices.resize(
      std::min<size_t>(raw.size(), get(configuration, CUDNN_ATTR_ENGINECFG_KNOB_CHOICES, CUDNN_TYPE_BACKEND_DESCRIPTOR,
                                       raw.size(), static_cast<void*>(raw.data()))));
  std::map<cudnnBackendKnobType_t, int64_t> knobs;
  for (const Descriptor& choice : choices) {
    cudnnBackendKnobType_t knob{};
    get(choice, CUDNN_ATTR_KNOB_CHOICE_KNOB_TYPE, CUDNN_TYPE_KNOB_TYPE, 1, &knob);
    knobs[knob] = get_integer(choice, CUDNN_ATTR_KNOB_CHOICE_KNOB_VALUE);
  }
  return knobs;
}

}  // namespace

std::shared_ptr<cudnnContext> make_cudnn_handle(const Gpu& gpu, cudaStream_t stream) {
  cudnnHandle_t raw = nullptr;
  require(cudnnCreate(&raw), "starting");
  std::shared_ptr<cudnnContext> handle = owned_on(gpu, raw, cudnnDestroy);
  require(cudnnSetStream(raw, stream), "starting");
  return handle;
}

std::string ConvolutionProblem::to_string() const {
  constexpr std::array kPasses{"forward", "input gradient", "weight gradient"};
  using ortrain::to_string;
  return text("{} in {} between {} and {}, weight {}, stride {}, dilation {}, padding {} and {}, aligned to {}{}",
              kPasses[static_cast<int>(pass)], name_of(dtype), to_string(dense), to_string(strided), to_string(weight),
              to_string(stride), to_string(dilation), to_string(pad_before), to_string(pad_after), alignment,
              accumulate ? ", accumulating" : "");
}

void ConvolutionPlan::execute(CudaStream& stream, const void* dense, const void* weight, const void* strided,
                              void* workspace) const {
  const std::array addresses{dense, weight, strided};
  const Descriptor pack = Builder(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR)
                              .set(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64, kTensorIds.data(), 3)
                              .set(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, addresses.data(), 3)
                              .set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, workspace)
                              .finish();
  require(cudnnBackendExecute(stream.cudnn(), descriptor.get(), pack.get()), "starting a convolution");
}

Descriptor describe_to_cudnn(const Gpu& gpu) {
  const std::string json = text(
      R"({{"deviceVer":{},"deviceName":"{}","multiProcessorCount":{},"totalGlobalMem":{},"l2CacheSize":{},)"
      R"("smClockRateKHz":{},"memClockRateKHz":{},"maxSharedMemoryPerBlockOptin":{},"maxThreadsPerSM":{},)"
      R"("maxCtasPerSM":{},"driverVer":{},"cudaDeviceId":0,"pciDeviceId":0,"isTccDriver":0,"supportCoopLaunch":1,)"
      R"("warpSize":32,"maxSharedMemoryPerBlock":49152,"reservedSharedMemoryPerBlock":{},"maxRegistersPerSM":65536,)"
      R"("regsPerBlock":65536,"maxThreadsPerBlock":1024,"maxBlockSize":[1024,1024,64],)"
      R"("maxGridSize":[2147483647,65535,65535]}})",
      // cuDNN has dropped Volta, whose plans are therefore made with the workspaces of Turing.
      std::max(gpu.capability, 75) * 10, gpu.model, gpu.multiprocessors, gpu.memory_bytes, gpu.cache_bytes,
      gpu.clock_khz, gpu.memory_clock_khz, gpu.shared_bytes_per_block, gpu.threads_per_multiprocessor,
      gpu.threads_per_multiprocessor / 64, CUDART_VERSION, gpu.capability < 80 ? 0 : 1024);
  return Builder(CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR)
      .set(CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION, CUDNN_TYPE_CHAR, json.c_str(), json.size() + 1)
      .finish();
}

std::vector<EngineCandidate> list_engines(const CudnnTarget& target, const ConvolutionProblem& problem,
                                          bool fallbacks) {
  // Unless something holds NVRTC, cuDNN loads and unloads it for each problem, which takes most of a plan's time.
  [[maybe_unused]] static const void* const held_nvrtc =
      dlopen(text("libnvrtc.so.{}", CUDART_VERSION / 1000).c_str(), RTLD_LAZY);
  Builder builder(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR);
  builder.set(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, describe_graph(target, problem))
      .set(CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, fallbacks ? CUDNN_HEUR_MODE_FALLBACK : CUDNN_HEUR_MODE_A);
  if (target.description) builder.set(CUDNN_ATTR_ENGINEHEUR_DEVICEPROP, target.description);
  const cudnnStatus_t status = builder.try_finish();
  if (CUDNN_STATUS_CATEGORY(status) == CUDNN_STATUS_NOT_SUPPORTED) return {};
  require(status, "looking for an engine");
  const Descriptor heuristics = builder.unfinished();

  std::vector<Descriptor> configurations;
  std::vector<void*> raw;
  for (int64_t i = get(heuristics, CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_TYPE_BACKEND_DESCRIPTOR, 0, nullptr); i > 0;
       --i) {
    configurations.push_back(Builder(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR).keep(heuristics).unfinished());
    raw.push_back(configurations.back().get());
  }
  if (raw.empty()) return {};
  configurations.resize(
      std::min<size_t>(raw.size(), get(heuristics, CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_TYPE_BACKEND_DESCRIPTOR,
                                       raw.size(), static_cast<void*>(raw.data()))));
  std::vector<EngineCandidate> candidates;
  for (const Descriptor& configuration : configurations) candidates.push_back(examine(configuration));
  return candidates;
}

std::optional<ConvolutionPlan> make_plan(const CudnnTarget& target, const EngineCandidate& candidate) {
  Builder builder(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
  builder.set(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, candidate.configuration);
  if (target.handle != nullptr) builder.set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, target.handle);
  if (builder.try_finish() != CUDNN_STATUS_SUCCESS) return std::nullopt;
  const Descriptor plan = builder.unfinished();
  ConvolutionPlan result{plan, candidate.engine, candidate.tensor_cores,
                         get_integer(plan, CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE)};
  for (const auto& [knob, value] : knobs_of(candidate.configuration)) {
    result.knobs += text(" {}={}", static_cast<int>(knob), value);
    if (knob == CUDNN_KNOB_TYPE_SPLIT_K || knob == CUDNN_KNOB_TYPE_SPLIT_K_SLC || knob == CUDNN_KNOB_TYPE_SPLIT_P_SLC)
      result.splits *= std::max<int64_t>(value, 1);
  }
  return result;
}

}  // namespace ortrain::cuda
