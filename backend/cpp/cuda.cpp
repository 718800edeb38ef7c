// A C interface to CUDA graphs and libtorch's GPU settings, for src/cuda.rs.

#include <ATen/Context.h>

#include "guarded.h"

// False if it failed.
using Work = bool (*)(void* state);

#ifdef WITH_CUDA
#include <ATen/cuda/CUDAGraph.h>
// Unlike CUDA's own guard, this one needs no link to the CUDA runtime.
#include <c10/core/StreamGuard.h>

namespace {

using Graph = std::shared_ptr<at::cuda::CUDAGraph>;

// What a thread keeps for each GPU. It is never freed, as CUDA may be gone when the thread ends.
struct Recorder {
  // The default stream cannot be captured.
  c10::Stream stream;
  // Keeps the memory pool alive for the next graph.
  Graph last;
};

Graph* run_first(c10::DeviceIndex gpu, Work work, void* state) {
  thread_local std::unordered_map<c10::DeviceIndex, Recorder*> recorders;
  auto*& recorder = recorders[gpu];
  if (!recorder) {
    // cuBLAS must have set itself up on a stream before that is captured.
    recorder = new Recorder{c10::cuda::getStreamFromPool(false, gpu), nullptr};
    c10::cuda::getCurrentCUDAStream(gpu).unwrap().synchronize();
    c10::StreamGuard guard(recorder->stream);
    work(state);
    recorder->stream.synchronize();
    return nullptr;
  }
  auto graph = std::make_shared<at::cuda::CUDAGraph>();
  {
    c10::StreamGuard guard(recorder->stream);
    auto pool = recorder->last ? recorder->last->pool() : at::cuda::graph_pool_handle();
    // Other threads, such as NCCL's watchdog, may go on using CUDA.
    graph->capture_begin(pool, cudaStreamCaptureModeThreadLocal);
    bool is_whole = work(state);
    graph->capture_end();
    if (!is_whole) {
      return nullptr;
    }
  }
  recorder->last = graph;
  graph->replay();
  return new Graph(graph);
}

}  // namespace

// Runs `work` once. If it could be recorded too, `graph` is set, and later calls replay that.
extern "C" const char* turnwise_graph_run(int32_t gpu, Graph** graph, Work work, void* state) {
  return guarded([&] {
    if (*graph) {
      (**graph)->replay();
    } else {
      *graph = run_first(static_cast<c10::DeviceIndex>(gpu), work, state);
    }
  });
}

extern "C" void turnwise_graph_free(Graph* graph) { delete graph; }

#else

extern "C" const char* turnwise_graph_run(int32_t, void**, Work, void*) {
  return "this build has no CUDA";
}

extern "C" void turnwise_graph_free(void*) {}

#endif

extern "C" void turnwise_avoid_cudnn_attention() noexcept {
  at::globalContext().setSDPUseCuDNN(false);
}
