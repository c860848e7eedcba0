// Stream capture and graphs. A capturing stream keeps its work and does none; Machine::begin_work() and the functions
// that allocate or wait refuse what a capture forbids, and spoil it as CUDA does.
#include "tests/cuda/stand_in/machine.h"

using namespace ortrain;
using namespace ortrain::stand_in;

struct CUgraphExec_st {
  CUgraph_st graph;
};

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  return runtime_call([&] {
    CUstream_st& queue = machine().stream(stream);
    demand(!queue.capture && this_thread().capturing == nullptr, "a capture begins within another");
    demand(mode == cudaStreamCaptureModeThreadLocal, "a capture would restrict other threads, or not its own");
    demand(machine().settings.captures, "the driver does not capture");
    queue.capture = std::make_unique<CUgraph_st>(CUgraph_st{.device = queue.device});
    this_thread().capturing = queue.capture.get();
  });
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* pGraph) {
  *pGraph = nullptr;
  return runtime_call([&] {
    CUstream_st& queue = machine().stream(stream);
    demand(queue.capture && queue.capture.get() == this_thread().capturing, "another thread ends a capture, or none");
    std::unique_ptr<CUgraph_st> graph = std::move(queue.capture);
    this_thread().capturing = nullptr;
    demand(graph->breach.empty(), "a capture was spoilt: {}", graph->breach);
    *pGraph = graph.release();
  });
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* pGraphExec, cudaGraph_t graph, unsigned long long /*flags*/) {
  return runtime_call([&] {
    machine().demand_may_synchronize("a graph is instantiated");
    demand(graph->device == this_thread().device, "a graph is instantiated on another GPU");
    *pGraphExec = new CUgraphExec_st{*graph};
    if (machine().settings.graphs_lose_a_launch) (*pGraphExec)->graph.nodes.pop_back();
  });
}

cudaError_t cudaGraphUpload(cudaGraphExec_t /*graphExec*/, cudaStream_t stream) {
  return runtime_call([&] {
    machine().demand_may_synchronize("a graph is uploaded");
    machine().begin_work(stream);
  });
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graphExec, cudaStream_t stream) {
  return runtime_call([&] {
    demand(graphExec->graph.device == machine().begin_call(stream).device, "a graph is launched on another GPU");
    ++machine().counts.replays;
    for (const Work& node : graphExec->graph.nodes) node(machine().begin_work(stream));
  });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  return runtime_call([&] { delete graph; });
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graphExec) {
  return runtime_call([&] { delete graphExec; });
}
