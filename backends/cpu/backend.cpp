#include "backends/cpu/backend.h"

#include <sys/mman.h>

#include "backends/cpu/all_reduce.h"
#include "backends/cpu/catalogue.h"
#include "backends/cpu/convolution/product.h"
#include "backends/cpu/stream.h"
#include "runtime/host.h"
#include "runtime/units.h"

namespace ortrain {
namespace cpu {
namespace {

// Round figures for a server core. Winograd's method makes the first larger than the core's peak.
constexpr double kFlopsPerLane = 25e9;
constexpr double kBytesPerCore = 20e9;
constexpr double kBytesPerMachine = 100e9;

bool is_cpu_name(const std::string& name) {
  return name == "cpu" ||
         (name.starts_with("cpu:") && name.size() > 4 && name.find_first_not_of("0123456789", 4) == std::string::npos);
}

// Zeroed pages that cost nothing until they are touched.
Memory map_memory(int64_t bytes) {
  const size_t length = std::max<int64_t>(bytes, 1);
  void* pages = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) {
    fail("the system refused {} of memory. Set a smaller memory budget, or use a smaller batch.", format_bytes(bytes));
  }
  // Only advice. Huge pages spare the first step most of its page faults, and every step its TLB misses.
  madvise(pages, length, MADV_HUGEPAGE);
  return {static_cast<std::byte*>(pages), [length](std::byte* start) { munmap(start, length); }};
}

DeviceInfo describe(const std::string& name, const Host& host, int threads, int devices) {
  // Devices that outnumber the cores take turns on them.
  const double cores = std::min<double>(threads, 1.0 * host.cores / devices);
  const double bandwidth = std::min(cores * kBytesPerCore, kBytesPerMachine / devices);
  return {.name = name,
          .model = text("{}, {} thread{}", host.model, threads, threads == 1 ? "" : "s"),
          .memory_bytes = host.memory_bytes / devices,
          .shares_host_memory = true,
          .precisions = {Precision::fp32},
          .flops_per_second = cores * kFlopsPerLane * static_cast<double>(vector_lanes()),
          .memory_bytes_per_second = bandwidth,
          .link_bytes_per_second = bandwidth / 2,
          .link_latency_seconds = 50e-6,
          .host_bytes_per_second = bandwidth / 2,
          .launch_seconds = 5e-6};
}

class CpuBackend final : public Backend {
 public:
  CpuBackend(const std::vector<std::string>& names, const BackendOptions& options) : options_(options) {
    const Host host = inspect_host();
    const int count = std::ssize(names);
    // Equal shares, since the devices get equal work and wait for each other.
    device_ = {std::max(1, (options.threads > 0 ? options.threads : host.cores) / count), options.direct_convolutions};
    for (const std::string& name : names) infos_.push_back(describe(name, host, device_.threads, count));
  }

  const BackendOptions& options() const override { return options_; }

  bool reads_bands(const Op& op, int input) const override { return cpu::reads_bands(op, input); }
  std::optional<int64_t> overhead_bytes(const Op& op, const Signature& signature) const override {
    return cpu::overhead_bytes(op, signature);
  }
  KernelPtr make_kernel(int /*device*/, const KernelRequest& request) override {
    return cpu::make_kernel(request, device_);
  }

  Memory allocate(int /*device*/, int64_t bytes) override { return map_memory(bytes); }
  Memory allocate_host(int64_t bytes) override { return map_memory(bytes); }
  std::unique_ptr<Stream> make_stream(int /*device*/) override {
    return std::make_unique<CpuStream>(device_.threads, failure_);
  }
  std::unique_ptr<Event> make_event(int /*device*/, bool /*timed*/) override {
    return std::make_unique<CpuEvent>(failure_);
  }

  bool can_all_reduce(const std::vector<int>& /*devices*/) const override { return true; }
  void all_reduce(const std::vector<CollectiveTensor>& tensors, const std::vector<CollectiveMember>& members) override {
    cpu::all_reduce(*this, tensors, members);
  }

 private:
  BackendOptions options_;
  Device device_;
  std::shared_ptr<PendingFailure> failure_ = std::make_shared<PendingFailure>();
};

}  // namespace
}  // namespace cpu

std::unique_ptr<Backend> make_cpu_backend(const std::vector<std::string>& device_names, const BackendOptions& options) {
  if (device_names.empty()) fail("no device was named. Name at least one, such as cpu:0.");
  for (const std::string& name : device_names) {
    if (!cpu::is_cpu_name(name)) fail("'{}' is not a CPU device. They are named cpu:0, cpu:1 and so on.", name);
  }
  if (options.precision != Precision::fp32) {
    fail("CPU devices compute in fp32, not {}. Use fp32, or a GPU.", name_of(options.precision));
  }
  return std::make_unique<cpu::CpuBackend>(device_names, options);
}

}  // namespace ortrain
