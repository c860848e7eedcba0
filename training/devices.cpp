#include "training/devices.h"

#include <dlfcn.h>

#include <algorithm>

#include "backends/cpu/backend.h"
#include "runtime/error.h"

namespace ortrain {
namespace {

bool is_cpu(const std::string& name) { return name == "cpu" || name.starts_with("cpu:"); }

bool has_gpu_driver() { return dlopen(kGpuDriverFile, RTLD_LAZY) != nullptr; }

// Beside the library that holds this code, or in ../lib from the program.
std::filesystem::path find_gpu_plugin() {
  std::vector<std::filesystem::path> folders;
  Dl_info library{};
  if (dladdr(reinterpret_cast<const void*>(&is_cpu), &library) != 0 && library.dli_fname != nullptr) {
    const std::filesystem::path file = library.dli_fname;
    if (file.is_absolute()) folders.push_back(file.parent_path());
  }
  std::error_code error;
  folders.push_back(std::filesystem::read_symlink("/proc/self/exe", error).parent_path().parent_path() / "lib");
  for (const std::filesystem::path& folder : folders) {
    if (exists(folder / kGpuPluginFile, error)) return folder / kGpuPluginFile;
  }
  fail(
      "this ortrain has no CUDA back end: '{}' is missing. Build it again where the CUDA toolkit, cuDNN 9 and NCCL "
      "are installed.",
      (folders.back() / kGpuPluginFile).string());
}

const GpuPlugin& load_gpu_plugin() {
  const std::filesystem::path path = find_gpu_plugin();
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* entry = library == nullptr ? nullptr : dlsym(library, kGpuPluginSymbol);
  if (entry == nullptr) {
    fail("cannot load the CUDA back end: {}. Add the folders of CUDA, cuDNN 9 and NCCL to LD_LIBRARY_PATH.", dlerror());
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

}  // namespace

Precision parse_precision(const std::string& name) {
  for (const Precision precision : {Precision::fp32, Precision::tf32, Precision::bf16, Precision::fp16}) {
    if (name == name_of(precision)) return precision;
  }
  fail("there is no precision '{}'. Use fp32, tf32, bf16 or fp16.", name);
}

std::unique_ptr<Backend> open_backend(const ExecutionOptions& options, Observer& observer) {
  if (options.threads < 0) fail("--threads may not be negative.");
  const std::vector<std::string> names = options.devices.empty() ? default_devices(observer) : options.devices;
  BackendOptions settings{.precision = options.precision.value_or(Precision::fp32),
                          .direct_convolutions = options.direct_convolutions,
                          .threads = options.threads,
                          .autotune = options.autotune};
  if (std::ranges::all_of(names, is_cpu)) return make_cpu_backend(names, settings);
  if (std::ranges::any_of(names, is_cpu)) fail("--devices names both CPU devices and others. Use only one kind.");
  const GpuPlugin& plugin = plugin_for(names.front());
  if (!options.precision) settings.precision = plugin.default_precision(names);
  return plugin.open(names, settings);
}

Machine survey_machine() {
  Machine machine{.cpu = make_cpu_backend({"cpu:0"}, {})->devices().front(), .gpus = gpu_inventory()};
  if (!machine.gpus.versions.empty()) machine.described_gpus = load_gpu_plugin().described_names();
  return machine;
}

}  // namespace ortrain
