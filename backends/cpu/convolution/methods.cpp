#include "backends/cpu/convolution/methods.h"

#include "backends/cpu/catalogue.h"

namespace ortrain::cpu {

KernelPtr make_convolution(const KernelRequest& request, const Device& device) {
  return make_library_convolution(request, device);
}

KernelPtr make_weight_gradient(const KernelRequest& request, const Device& device) {
  return make_library_weight_gradient(request, device);
}

}  // namespace ortrain::cpu
