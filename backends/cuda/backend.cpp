// The back end, and the plug-in's entry point.
#include <algorithm>
#include <set>

#include "backends/cuda/collectives.h"
#include "backends/cuda/kernels/recipes.h"
#include "backends/cuda/peers.h"

namespace ortrain::cuda {
namespace {

constexpr int kDescribedGpusPerMachine = 8;

bool has_precision(const Gpu& gpu, Precision precision) { return std::ranges::count(gpu.precisions(), precision) > 0; }

class CudaBackend final : public GpuBackend {
 public:
  CudaBackend(std::vector<Gpu> gpus, const BackendOptions& options)
      : options_(options), devices_(std::make_shared<Devices>(std::move(gpus))) {
    for (const Gpu& gpu : devices_->gpus) {
      if (!has_precision(gpu, options.precision)) {
        fail("{} ({}) has no {} arithmetic. Use --precision fp32 or fp16.", gpu.name, gpu.model,
             name_of(options.precision));
      }
      infos_.push_back(gpu.info(options.precision));
      if (gpu.is_described()) infos_.back().machine = static_cast<int>(infos_.size() - 1) / kDescribedGpusPerMachine;
    }
    if (devices_->gpus.front().is_described()) return;
    peers_are_sound_ = connect_peers(devices_);
    for (size_t device = 0; device < infos_.size(); ++device) infos_[device].memory_bytes = free_share(device);
  }

  const BackendOptions& options() const override { return options_; }

  std::shared_ptr<const Kernel> make_kernel(int device, const KernelRequest& request) override {
    const Libraries libraries{options_.precision, [&]() -> EngineChooser& { return engines(device); }};
    return kernel_of(make_recipe(request, libraries), device, request);
  }
  std::optional<int64_t> overhead_bytes(const Op& op, const Signature& signature) const override {
    return overhead_of(op, signature);
  }

  Memory allocate(int device, int64_t bytes) override { return allocate_on(devices_->gpus.at(device), bytes); }
  Memory allocate_host(int64_t bytes) override { return allocate_pinned(devices_->gpus.front(), bytes); }
  std::unique_ptr<Stream> make_stream(int device) override { return std::make_unique<CudaStream>(devices_, device); }
  std::unique_ptr<Stream> make_urgent_stream(int device) override {
    return std::make_unique<CudaStream>(devices_, device, true);
  }
  std::unique_ptr<Event> make_event(int device, bool timed) override {
    return std::make_unique<CudaEvent>(devices_, device, timed);
  }

  // NCCL refuses two ranks on one GPU, and would use the very links that the test at start-up found broken.
  bool can_all_reduce(const std::vector<int>& devices) const override {
    if (devices_->gpus.front().is_described()) return true;
    std::set<int> ordinals;
    for (const int device : devices) ordinals.insert(devices_->gpus.at(device).ordinal);
    return peers_are_sound_ && ordinals.size() == devices.size();
  }

  void all_reduce(const std::vector<CollectiveTensor>& tensors, const std::vector<CollectiveMember>& members) override {
    collectives_.all_reduce(tensors, members);
  }
  void join(const GpuWorld& world) override { collectives_.join(world); }
  void all_reduce_world(const std::vector<CollectiveTensor>& tensors,
                        const std::vector<CollectiveMember>& members) override {
    collectives_.all_reduce_world(tensors, members);
  }
  void transfer(const std::vector<GpuTransfer>& transfers) override { collectives_.transfer(transfers); }

 private:
  std::shared_ptr<const Kernel> kernel_of(Recipe recipe, int device, const KernelRequest& request) {
    const auto chooser = engines_.find(infos_[device].name);
    std::vector<EngineChoice> kept =
        chooser != engines_.end() ? chooser->second.take_kept() : std::vector<EngineChoice>();
    // Plans for many described GPUs would fill the memory with requests that are never tried.
    if (infos_[device].is_only_described)
      return std::make_shared<CudaKernel>(std::move(recipe), KernelRequest{}, nullptr);
    std::function<bool()> try_engines;
    if (!kept.empty())
      try_engines = [&engines = chooser->second, kept = std::move(kept)] { return engines.pass(kept); };
    return std::make_shared<CudaKernel>(std::move(recipe), request, std::move(try_engines));
  }

  // Other programs may hold some of the memory, and devices that share a GPU share the rest.
  int64_t free_share(size_t device) const {
    const Gpu& gpu = devices_->gpus[device];
    size_t free = 0;
    size_t total = 0;
    on_gpu(gpu, [&] { require(cudaMemGetInfo(&free, &total), "asking for its free memory"); });
    return static_cast<int64_t>(free) / std::ranges::count(devices_->gpus, gpu.ordinal, &Gpu::ordinal);
  }

  EngineChooser& engines(int device) {
    return engines_.try_emplace(infos_.at(device).name, devices_, device, options_, verdicts_).first->second;
  }

  BackendOptions options_;
  std::shared_ptr<Devices> devices_;
  bool peers_are_sound_ = true;
  EngineVerdicts verdicts_;
  std::map<std::string, EngineChooser> engines_;  // By the GPU's name.
  Collectives collectives_{devices_};
};

class CudaPlugin final : public GpuPlugin {
 public:
  GpuInventory inventory() const override { return take_inventory(); }

  std::vector<std::string> described_names() const override {
    std::vector<std::string> names;
    for (const Gpu& gpu : described_gpus()) names.push_back(gpu.name);
    return names;
  }

  Precision default_precision(const std::vector<std::string>& names) const override {
    const auto has_tf32 = [](const Gpu& gpu) { return has_precision(gpu, Precision::tf32); };
    return std::ranges::all_of(find_gpus(names), has_tf32) ? Precision::tf32 : Precision::fp32;
  }

  std::unique_ptr<GpuBackend> open(const std::vector<std::string>& names,
                                   const BackendOptions& options) const override {
    return std::make_unique<CudaBackend>(find_gpus(names), options);
  }
};

}  // namespace
}  // namespace ortrain::cuda

const ortrain::GpuPlugin* ortrain::ortrain_gpu_plugin(int version) {
  static const cuda::CudaPlugin plugin;
  return version == kGpuPluginVersion ? &plugin : nullptr;
}
