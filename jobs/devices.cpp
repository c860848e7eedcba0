#include "jobs/devices.h"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "backends/cluster/backend.h"
#include "backends/cpu/backend.h"
#include "runtime/error.h"
#include "runtime/host.h"
#include "runtime/words.h"

namespace ortrain {
namespace {

bool is_cpu(const std::string& name) { return name == "cpu" || name.starts_with("cpu:"); }

bool has_gpu_driver() { return dlopen(kGpuDriverFile, RTLD_LAZY) != nullptr; }

// Beside the library that holds this code, or in ../lib from the program.
std::filesystem::path find_plugin(const char* file_name, const char* what, const char* needs) {
  std::vector<std::filesystem::path> folders;
  Dl_info library{};
  if (dladdr(reinterpret_cast<const void*>(&is_cpu), &library) != 0 && library.dli_fname != nullptr) {
    const std::filesystem::path file = library.dli_fname;
    if (file.is_absolute()) folders.push_back(file.parent_path());
  }
  std::error_code error;
  folders.push_back(std::filesystem::read_symlink("/proc/self/exe", error).parent_path().parent_path() / "lib");
  for (const std::filesystem::path& folder : folders) {
    if (exists(folder / file_name, error)) return folder / file_name;
  }
  fail("this ortrain has no {}: '{}' is missing. Build it again where {} installed.", what,
       (folders.back() / file_name).string(), needs);
}

// The plug-in takes a library that is already loaded, and a process must not have two of one name.
void load_nvidias_wheels() {
  const char* folder = std::getenv("ORTRAIN_NVIDIA_WHEELS");
  if (folder == nullptr) return;
  for (const std::filesystem::path file :
       {"cu13/lib/libcublas.so.13", "cu13/lib/libnvrtc.so.13", "cudnn/lib/libcudnn.so.9", "nccl/lib/libnccl.so.2"}) {
    if (dlopen(file.filename().c_str(), RTLD_LAZY | RTLD_NOLOAD) == nullptr)
      dlopen((folder / ("nvidia" / file)).c_str(), RTLD_LAZY);
  }
}

const GpuPlugin& load_gpu_plugin() {
  load_nvidias_wheels();
  const std::filesystem::path path =
      find_plugin(kGpuPluginFile, "CUDA back end", "the CUDA toolkit, cuDNN 9 and NCCL are");
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* entry = library == nullptr ? nullptr : dlsym(library, kGpuPluginSymbol);
  if (entry == nullptr) {
    fail(
        "cannot load the CUDA back end: {}. Add the folders of CUDA, cuDNN 9 and NCCL to LD_LIBRARY_PATH, or name a "
        "folder of NVIDIA's wheels in ORTRAIN_NVIDIA_WHEELS.",
        dlerror());
  }
  const GpuPlugin* plugin = reinterpret_cast<decltype(&ortrain_gpu_plugin)>(entry)(kGpuPluginVersion);
  if (plugin == nullptr)
    fail("'{}' belongs to another version of ortrain. Build or install both together.", path.string());
  return *plugin;
}

GpuInventory gpu_inventory() {
  try {
    return load_gpu_plugin().inventory();
  } catch (const Error& error) {
    return {.why_unavailable = error.what()};
  }
}

// In lower case, and with "4xt4" as four names.
std::vector<std::string> spelt_out(const std::vector<std::string>& given) {
  constexpr int kMostDevices = 1024;
  std::vector<std::string> names;
  for (const std::string& word : given) {
    const std::string name = lower_case(word);
    const size_t times = name.find('x');
    const std::optional<int64_t> count =
        times == std::string::npos ? std::nullopt : to_number<int64_t>(name.substr(0, times));
    if (count.value_or(1) < 1 || count.value_or(1) > kMostDevices - std::ssize(names))
      fail("--devices {}: the count of devices must be from 1 to {}.", word, kMostDevices);
    names.insert(names.end(), count.value_or(1), count ? name.substr(times + 1) : name);
  }
  return names;
}

std::vector<std::string> default_devices(Observer& observer) {
  if (!has_gpu_driver()) return {"cpu:0"};
  const GpuInventory gpus = gpu_inventory();
  if (gpus.devices.empty()) {
    observer.warn(text("running on the CPU, although this machine has a GPU driver: {}", gpus.why_unavailable));
    return {"cpu:0"};
  }
  std::vector<std::string> names;
  for (const DeviceInfo& device : gpus.devices) names.push_back(device.name);
  return names;
}

const GpuPlugin& plugin_for(const std::string& device) {
  try {
    return load_gpu_plugin();
  } catch (const Error& error) {
    fail("cannot use the device '{}': {} CPU devices are named cpu:0, cpu:1, and so on.", device, error.what());
  }
}

std::unique_ptr<Backend> open_own_devices(const std::vector<std::string>& names, int threads,
                                          const ExecutionOptions& options) {
  BackendOptions settings{.precision = options.precision.value_or(Precision::fp32),
                          .direct_convolutions = options.direct_convolutions,
                          .threads = threads,
                          .autotune = options.autotune,
                          .nondeterministic = options.nondeterministic};
  if (std::ranges::all_of(names, is_cpu)) return make_cpu_backend(names, settings);
  if (std::ranges::any_of(names, is_cpu)) fail("--devices names both CPU devices and others. Use only one kind.");
  const GpuPlugin& plugin = plugin_for(names.front());
  if (!options.precision) settings.precision = plugin.default_precision(names);
  return plugin.open(names, settings);
}

// A launcher either gives each rank its own cores, or lets all of a machine's ranks use all of them.
int own_cores(const Neighbours& neighbours) {
  return std::clamp(static_cast<int>(sysconf(_SC_NPROCESSORS_ONLN)) / neighbours.count, 1, inspect_host().cores);
}

void warn_of_few_cores(Network& network, bool has_gpus, int cores, Observer& observer) {
  constexpr int kWanted = 4;  // For issuing, for NCCL and for the feed.
  const std::vector<std::string> counts = network.all_gather(has_gpus && cores < kWanted ? text("{}", cores) : "");
  const auto few = std::ranges::find_if(counts, [](const std::string& count) { return !count.empty(); });
  if (few == counts.end() || network.rank() > 0) return;
  observer.warn(
      text("rank {} has {} of the {} or more cores that it needs to keep its GPUs busy. Give mpirun --bind-to none, or "
           "srun --cpus-per-task.",
           few - counts.begin(), *few, kWanted));
}

}  // namespace

std::unique_ptr<Backend> open_backend(const ExecutionOptions& options, Observer& observer) {
  if (options.threads < 0) fail("--threads may not be negative.");
  std::vector<std::string> names = options.devices.empty() ? default_devices(observer) : spelt_out(options.devices);
  if (!is_under_launcher()) return open_own_devices(names, options.threads, options);

  std::unique_ptr<Network> network = open_network(find_plugin(kNetworkPluginFile, "support for MPI", "Open MPI is"));
  const Neighbours neighbours = find_neighbours(*network);
  const bool has_gpus = !is_cpu(names.front());
  const std::vector<std::string> share =
      own_gpus(*network, has_gpus && options.devices.empty() ? gpu_inventory().devices : std::vector<DeviceInfo>());
  if (!share.empty()) names = share;
  warn_of_few_cores(*network, has_gpus, own_cores(neighbours), observer);
  const int threads = options.threads > 0 ? options.threads : own_cores(neighbours);
  return make_cluster_backend(open_own_devices(names, threads, options), std::move(network), neighbours);
}

Machine survey_machine() {
  Machine machine{.cpu = make_cpu_backend({"cpu:0"}, {})->devices().front(), .gpus = gpu_inventory()};
  if (!machine.gpus.versions.empty()) machine.described_gpus = load_gpu_plugin().described_names();
  return machine;
}

}  // namespace ortrain
