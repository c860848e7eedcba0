// Runs our kernels' own source, thread after thread, and checks each access that it announces.
#include <algorithm>
#include <array>

#include "backends/cuda/device/launch.cuh"
#include "tests/cuda/stand_in/machine.h"

namespace ortrain::cuda {
namespace {

using namespace stand_in;

// The bytes that one launch touches. Neighbouring threads touch neighbouring bytes, so most accesses just widen one
// of a few open spans.
class Footprint {
 public:
  explicit Footprint(int device) : device_(device) {}

  void add(Span access) {
    for (Open& open : open_) {
      if (access.begin > open.span.end || access.end < open.span.begin || access.written != open.span.written) continue;
      if (access.begin < open.bounds.begin || access.end > open.bounds.end) break;
      open.span = {std::min(open.span.begin, access.begin), std::max(open.span.end, access.end), access.written};
      return;
    }
    Open& oldest = open_[closed_.size() % open_.size()];
    closed_.push_back(oldest.span);
    oldest = {access, machine().locate(access.begin, access.end - access.begin, device_, "a kernel").span};
  }

  // Disjoint among those read, and among those written.
  std::vector<Span> spans() {
    for (const Open& open : open_) closed_.push_back(open.span);
    std::ranges::sort(closed_, {}, [](const Span& span) { return std::pair(span.written, span.begin); });
    std::vector<Span> merged;
    for (const Span& span : closed_) {
      if (!merged.empty() && merged.back().written == span.written && span.begin <= merged.back().end) {
        merged.back().end = std::max(merged.back().end, span.end);
      } else if (span.begin != nullptr) {
        merged.push_back(span);
      }
    }
    return merged;
  }

 private:
  struct Open {
    Span span;
    Span bounds;
  };

  int device_;
  std::array<Open, 8> open_{};
  std::vector<Span> closed_;
};

Footprint* running = nullptr;  // Guarded by the machine's lock, and meaningful only during a launch.

}  // namespace

void announce(const void* address, int bytes, Access access) {
  if ((reinterpret_cast<uintptr_t>(address) & (bytes - 1)) != 0) demand_aligned(address, bytes, "a kernel's access");
  const auto* begin = static_cast<const std::byte*>(address);
  running->add({begin, begin + bytes, access == Access::write});
}

void run_on_host(int64_t blocks, int phases, size_t parameter_bytes, cudaStream_t stream,
                 const std::function<void(int64_t block, int phase, int thread)>& thread) {
  const auto work = [=](const CUstream_st& queue) {
    demand(blocks >= 1 && blocks < (int64_t{1} << 31), "a grid of {} blocks is launched", blocks);
    demand(parameter_bytes <= 32764, "a kernel has {} bytes of parameters", parameter_bytes);
    // Every other launch runs backwards, so that a kernel that counts on an order gives different answers.
    const bool backwards = machine().counts.launches++ % 2 == 1;
    Footprint footprint(queue.device);
    running = &footprint;
    const int64_t lost = machine().settings.large_grids_lose_blocks && blocks > 8 ? blocks / 2 : 0;
    for (int64_t block = 0; block < blocks - lost; ++block) {
      for (int phase = 0; phase < phases; ++phase) {
        for (int i = 0; i < kBlock; ++i) {
          thread(backwards ? blocks - 1 - block : block, phase, backwards ? kBlock - 1 - i : i);
        }
      }
    }
    for (const Span& span : footprint.spans()) {
      machine().use(queue, span.begin, span.end - span.begin, span.written, "a kernel");
    }
  };
  runtime_call([&] { machine().submit(stream, work); });
}

}  // namespace ortrain::cuda
