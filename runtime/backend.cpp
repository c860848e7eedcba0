#include "runtime/backend.h"

#include <array>

#include "runtime/error.h"

namespace ortrain {

const char* name_of(Precision precision) {
  return std::array{"fp32", "tf32", "bf16", "fp16"}[static_cast<int>(precision)];
}

KernelRequest request_part(OpPtr op, const Signature& signature, const Domain& domain, const Region& part) {
  KernelRequest request{.op = std::move(op), .unchanging = std::vector<bool>(signature.inputs.size())};
  for (int i = 0; i < std::ssize(signature.inputs); ++i) {
    const TensorType& type = signature.inputs[i];
    request.inputs.push_back({type.dtype, type.shape, request.op->reads(signature, domain, i, part)});
  }
  for (int i = 0; i < std::ssize(signature.outputs); ++i) {
    const TensorType& type = signature.outputs[i];
    request.outputs.push_back({type.dtype, type.shape, writes(signature, domain, i, part)});
  }
  return request;
}

void Backend::exchange(const std::vector<Transfer>& /*transfers*/) { bug("one process has nobody to exchange with"); }

}  // namespace ortrain
