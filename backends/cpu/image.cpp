#include "backends/cpu/image.h"

namespace ortrain::cpu {

Grid::Grid(const Operand& operand) : samples(operand.region.front().size()) {
  const size_t rank = operand.region.size() - 2;
  for (size_t axis = 0; axis < rank; ++axis) {
    extents[3 - rank + axis] = operand.region[1 + axis].size();
    origin[3 - rank + axis] = operand.region[1 + axis].begin;
  }
}

Window3 local_window3(const Window& window, const Operand& dense, const Operand& strided) {
  Window3 local;
  std::ranges::copy_backward(local_window(window, dense, strided), local.end());
  return local;
}

Input::Input(const KernelRequest& request, const Sources& sources, int first_input)
    : first_input(first_input), grid(request.inputs[first_input]) {
  int index = first_input;
  for (const Source& source : sources) {
    const int64_t width = request.inputs[index].whole.back();
    const bool per_sample = source.affine && request.inputs[index + 1].whole.front() > 1;
    parts.push_back({{channels, channels + width}, source.activation.slope, source.affine, per_sample ? width : 0});
    channels += width;
    index += source.input_count();
  }
}

Input Input::bound(const KernelArguments& arguments) const {
  Input copy = *this;
  int index = first_input;
  for (Part& part : copy.parts) {
    part.x = input(arguments, index++);
    if (!part.affine) continue;
    part.scale = input(arguments, index++);
    part.shift = input(arguments, index++);
  }
  return copy;
}

}  // namespace ortrain::cpu
