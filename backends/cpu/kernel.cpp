#include "backends/cpu/kernel.h"

#include "backends/cpu/stream.h"

namespace ortrain::cpu {

void CpuKernel::launch(Stream& stream, const KernelArguments& arguments, const std::string& /*layer*/) const {
  auto& own = dynamic_cast<CpuStream&>(stream);
  own.call([this, arguments, &own] { run(arguments, own.team()); });
}

int CpuKernel::affordable_workers(const KernelRequest& request, const Device& device, int64_t bytes_each) const {
  const int64_t left = request.workspace_limit - workspace_bytes_;
  return std::clamp<int64_t>(left / std::max<int64_t>(bytes_each, 1), 1, device.threads);
}

}  // namespace ortrain::cpu
