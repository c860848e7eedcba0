// The real cuDNN checks the descriptors and makes the plans. The linker's --wrap sends the back end's calls through
// here first, where they are noted, so that an execution can be computed from what cuDNN was really told.
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

#include <cudnn_graph.h>

#include <algorithm>
#include <cstring>

#include "backends/cuda/cudnn.h"
#include "tests/cuda/stand_in/convolve.h"
#include "tests/cuda/stand_in/machine.h"

using namespace ortrain;
using namespace ortrain::stand_in;

struct cudnnContext {
  int device = 0;
  cudaStream_t stream = nullptr;
};

extern "C" {
decltype(cudnnBackendCreateDescriptor) __real_cudnnBackendCreateDescriptor;
decltype(cudnnBackendDestroyDescriptor) __real_cudnnBackendDestroyDescriptor;
decltype(cudnnBackendSetAttribute) __real_cudnnBackendSetAttribute;
decltype(cudnnBackendGetAttribute) __real_cudnnBackendGetAttribute;
decltype(cudnnBackendFinalize) __real_cudnnBackendFinalize;
decltype(cudnnGetVersion) __real_cudnnGetVersion;
decltype(cudnnGetLastErrorString) __real_cudnnGetLastErrorString;
}

namespace {

using Name = cudnnBackendAttributeName_t;

// What a descriptor has been told.
struct Notes {
  cudnnBackendDescriptorType_t type{};
  std::map<Name, std::vector<std::byte>> values;
  std::map<Name, std::shared_ptr<Notes>> parts;
  int device = -1;               // Of the handle that it was given.
  int64_t engine = 0;            // Of a plan's configuration,
  bool tensor_cores = false;     // like this.
  cuda::Descriptor description;  // What stands in for that handle.

  template <typename T>
  std::vector<T> all(Name name) const {
    const std::vector<std::byte>& bytes = values.at(name);
    std::vector<T> result(bytes.size() / sizeof(T));
    std::memcpy(static_cast<void*>(result.data()), bytes.data(), bytes.size());
    return result;
  }
  template <typename T>
  T one(Name name) const {
    return all<T>(name).at(0);
  }
  const Notes& part(Name name) const { return *parts.at(name); }
};

// The name under which an engine's configuration refers to the graph that it was found for.
constexpr Name kGraph = CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH;

std::map<void*, std::shared_ptr<Notes>>& descriptors() {
  static auto* const all = new std::map<void*, std::shared_ptr<Notes>>;
  return *all;
}

template <typename Body>
cudnnStatus_t call(Body body) {
  cudnnStatus_t status = CUDNN_STATUS_SUCCESS;
  this_thread().last_breach.clear();
  return guarded(true, false, [&] { status = body(); }) ? status : CUDNN_STATUS_BAD_PARAM;
}

size_t size_of(cudnnBackendAttributeType_t type) {
  if (type == CUDNN_TYPE_CHAR) return 1;
  return type == CUDNN_TYPE_INT64 || type == CUDNN_TYPE_VOID_PTR ? 8 : 4;
}

void note_engine(void* configuration, Notes& plan) {
  void* engine = nullptr;
  std::vector<cudnnBackendNumericalNote_t> notes(CUDNN_NUMERICAL_NOTE_TYPE_COUNT);
  int64_t count = 0;
  __real_cudnnBackendCreateDescriptor(CUDNN_BACKEND_ENGINE_DESCRIPTOR, &engine);
  __real_cudnnBackendGetAttribute(configuration, CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &count,
                                  static_cast<void*>(&engine));
  __real_cudnnBackendGetAttribute(engine, CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE,
                                  std::ssize(notes), &count, notes.data());
  __real_cudnnBackendGetAttribute(engine, CUDNN_ATTR_ENGINE_GLOBAL_INDEX, CUDNN_TYPE_INT64, 1, nullptr, &plan.engine);
  __real_cudnnBackendDestroyDescriptor(engine);
  notes.resize(count);
  plan.tensor_cores = std::ranges::count(notes, CUDNN_NUMERICAL_NOTE_TENSOR_CORE) > 0;
}

StridedTensor bind_tensor(const Notes& tensor, const Notes& pack, const CUstream_st& stream, bool written) {
  const auto ids = pack.all<int64_t>(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS);
  const auto found = std::ranges::find(ids, tensor.one<int64_t>(CUDNN_ATTR_TENSOR_UNIQUE_ID));
  demand(found != ids.end(), "a convolution's tensor has no address");
  const auto type = tensor.one<cudnnDataType_t>(CUDNN_ATTR_TENSOR_DATA_TYPE);
  StridedTensor bound{pack.all<void*>(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS).at(found - ids.begin()), DType::f32,
                      tensor.all<int64_t>(CUDNN_ATTR_TENSOR_DIMENSIONS),
                      tensor.all<int64_t>(CUDNN_ATTR_TENSOR_STRIDES)};
  if (type != CUDNN_DATA_FLOAT) bound.dtype = type == CUDNN_DATA_BFLOAT16 ? DType::bf16 : DType::f16;
  demand_aligned(bound.data, tensor.one<int64_t>(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT), "a convolution's tensor");
  machine().use(stream, bound.data, bound.bytes(), written, "a convolution");
  return bound;
}

DescribedConvolution bind_operation(const Notes& operation, const Notes& pack, const CUstream_st& stream) {
  using Result = DescribedConvolution::Result;
  DescribedConvolution convolution;
  const auto bind = [&](Result result, Name alpha, Name beta, Name window, Name x, Name w, Name y) {
    const Notes& geometry = operation.part(window);
    convolution = {.result = result,
                   .x = bind_tensor(operation.part(x), pack, stream, result == Result::x),
                   .w = bind_tensor(operation.part(w), pack, stream, result == Result::w),
                   .y = bind_tensor(operation.part(y), pack, stream, result == Result::y),
                   .stride = geometry.all<int64_t>(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES),
                   .dilation = geometry.all<int64_t>(CUDNN_ATTR_CONVOLUTION_DILATIONS),
                   .pad = geometry.all<int64_t>(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS),
                   .flips = geometry.one<cudnnConvolutionMode_t>(CUDNN_ATTR_CONVOLUTION_CONV_MODE) == CUDNN_CONVOLUTION,
                   .alpha = operation.one<float>(alpha),
                   .beta = operation.one<float>(beta)};
  };
  if (operation.type == CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR) {
    bind(Result::y, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA,
         CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X,
         CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y);
  } else if (operation.type == CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR) {
    bind(Result::x, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA,
         CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX,
         CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY);
  } else {
    bind(Result::w, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA,
         CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X,
         CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY);
  }
  return convolution;
}

// An engine may leave anything in its workspace, and do so before it reads its operands.
void use_workspace(void* plan, const Notes& pack, const CUstream_st& stream) {
  int64_t bytes = 0;
  __real_cudnnBackendGetAttribute(plan, CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64, 1, nullptr, &bytes);
  if (bytes == 0) return;
  void* workspace = pack.one<void*>(CUDNN_ATTR_VARIANT_PACK_WORKSPACE);
  demand_aligned(workspace, 128, "cuDNN's workspace");
  machine().use(stream, workspace, bytes, true, "cuDNN's workspace");
  std::memset(workspace, 0xff, bytes);
}

void execute(void* plan, const Notes& pack, const CUstream_st& stream) {
  demand(descriptors().contains(plan), "a graph outlives the plan of one of its convolutions");
  const Notes& notes = *descriptors().at(plan);
  const Notes& graph = notes.part(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG).part(kGraph);
  ++machine().counts.launches;
  DescribedConvolution convolution = bind_operation(graph.part(CUDNN_ATTR_OPERATIONGRAPH_OPS), pack, stream);
  convolution.rounds_to_tf32 = notes.tensor_cores && convolution.x.dtype == DType::f32;
  if (machine().settings.wrong_engines.contains(notes.engine) && element_count(convolution.x.extents) > 4096) {
    ++convolution.pad.back();
  }
  use_workspace(plan, pack, stream);
  convolve(convolution);
}

}  // namespace

extern "C" {

void __wrap_cudnnGetLastErrorString(char* message, size_t max_size) {
  const std::string& breach = this_thread().last_breach;
  if (breach.empty()) return __real_cudnnGetLastErrorString(message, max_size);
  message[breach.copy(message, max_size - 1)] = '\0';
}

size_t __wrap_cudnnGetVersion() {
  return machine().settings.cudnn_version > 0 ? machine().settings.cudnn_version : __real_cudnnGetVersion();
}

cudnnStatus_t __wrap_cudnnCreate(cudnnHandle_t* handle) {
  return call([&] {
    machine().demand_may_synchronize("a cuDNN handle is made");
    *handle = new cudnnContext{.device = this_thread().device};
    return CUDNN_STATUS_SUCCESS;
  });
}

cudnnStatus_t __wrap_cudnnDestroy(cudnnHandle_t handle) {
  delete handle;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t __wrap_cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  handle->stream = stream;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t __wrap_cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type, void** descriptor) {
  return call([&] {
    const cudnnStatus_t status = __real_cudnnBackendCreateDescriptor(type, descriptor);
    if (status == CUDNN_STATUS_SUCCESS) descriptors()[*descriptor] = std::make_shared<Notes>(Notes{.type = type});
    return status;
  });
}

cudnnStatus_t __wrap_cudnnBackendDestroyDescriptor(void* descriptor) {
  const std::lock_guard lock(machine().mutex);
  const auto notes = descriptors().extract(descriptor);
  return __real_cudnnBackendDestroyDescriptor(descriptor);
}

cudnnStatus_t __wrap_cudnnBackendSetAttribute(void* descriptor, Name name, cudnnBackendAttributeType_t type,
                                              int64_t count, const void* values) {
  return call([&] {
    Notes& notes = *descriptors().at(descriptor);
    if (type == CUDNN_TYPE_HANDLE) {
      notes.device = (*static_cast<const cudnnHandle_t*>(values))->device;
      demand(notes.device == this_thread().device, "cuDNN plans with the handle of a GPU that is not current");
      return CUDNN_STATUS_SUCCESS;
    }
    if (type == CUDNN_TYPE_BACKEND_DESCRIPTOR) {
      void* part = *static_cast<void* const*>(values);
      notes.parts[name] = descriptors().at(part);
      if (name == CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG) note_engine(part, notes);
    } else {
      const auto* bytes = static_cast<const std::byte*>(values);
      notes.values[name].assign(bytes, bytes + count * size_of(type));
    }
    return __real_cudnnBackendSetAttribute(descriptor, name, type, count, values);
  });
}

cudnnStatus_t __wrap_cudnnBackendFinalize(void* descriptor) {
  return call([&] {
    Notes& notes = *descriptors().at(descriptor);
    if (notes.type == CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR && notes.part(kGraph).device >= 0) {
      notes.description = cuda::describe_to_cudnn(machine().gpu());
      void* raw = notes.description.get();
      __real_cudnnBackendSetAttribute(descriptor, CUDNN_ATTR_ENGINEHEUR_DEVICEPROP, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1,
                                      static_cast<void*>(&raw));
    }
    return __real_cudnnBackendFinalize(descriptor);
  });
}

cudnnStatus_t __wrap_cudnnBackendGetAttribute(void* descriptor, Name name, cudnnBackendAttributeType_t type,
                                              int64_t room, int64_t* count, void* values) {
  return call([&] {
    for (int64_t i = 0; i < room && name == CUDNN_ATTR_ENGINEHEUR_RESULTS; ++i) {
      descriptors().at(static_cast<void**>(values)[i])->parts[kGraph] = descriptors().at(descriptor)->parts.at(kGraph);
    }
    return __real_cudnnBackendGetAttribute(descriptor, name, type, room, count, values);
  });
}

cudnnStatus_t __wrap_cudnnBackendExecute(cudnnHandle_t handle, void* plan, void* variant_pack) {
  return call([&] {
    const Notes& notes = *descriptors().at(plan);
    const Notes& graph = notes.part(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG).part(kGraph);
    demand(handle->device == this_thread().device, "a cuDNN handle of another GPU is used");
    demand(graph.device == handle->device, "a convolution that was planned for another GPU is run");
    machine().submit(handle->stream, [plan, pack = *descriptors().at(variant_pack)](const CUstream_st& stream) {
      execute(plan, pack, stream);
    });
    return CUDNN_STATUS_SUCCESS;
  });
}

}  // extern "C"
