#include "backends/cpu/image.h"

namespace ortrain::cpu {
namespace {

std::vector<Input::Band> bands_of(const KernelRequest& request, int input) {
  const Range all = request.inputs[input].region[1];
  std::vector<Input::Band> bands;
  int argument = static_cast<int>(request.inputs.size());
  for (const auto& [owner, rows] : request.bands) {
    if (owner == input) bands.push_back({{rows.begin - all.begin, rows.end - all.begin}, argument});
    ++argument;
  }
  if (bands.empty()) bands.push_back({{0, all.size()}, input});
  return bands;
}

}  // namespace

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
    : first_input(first_input),
      grid(request.inputs[first_input]),
      band_axis(5 - static_cast<int>(request.inputs[first_input].region.size())) {
  int index = first_input;
  for (const Source& source : sources) {
    const int64_t width = request.inputs[index].whole.back();
    const bool per_sample = source.affine && request.inputs[index + 1].whole.front() > 1;
    parts.push_back({{channels, channels + width},
                     source.activation,
                     source.affine,
                     per_sample ? width : 0,
                     bands_of(request, index)});
    channels += width;
    index += source.input_count();
  }
}

Input Input::bound(const KernelArguments& arguments) const {
  Input copy = *this;
  int index = first_input;
  for (Part& part : copy.parts) {
    for (Band& band : part.bands) band.x = input(arguments, band.argument);
    ++index;
    if (!part.affine) continue;
    part.scale = input(arguments, index++);
    part.shift = input(arguments, index++);
  }
  return copy;
}

}  // namespace ortrain::cpu
