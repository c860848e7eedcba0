#include "backends/cuda/device/formula.h"

#include "backends/cuda/device/access.cuh"

namespace ortrain::cuda {
namespace {

template <typename L, int kSlots>
struct Interpret {
  using T = typename L::Element;
  using Place = RowPacket<L::kCount>;

  static ORTRAIN_DEVICE L fetch(const Formula& formula, int input, const Place& at) {
    const int64_t* strides = formula.strides[input];
    const bool is_broadcast = strides[formula.rank - 1] == 0;
    int64_t index = is_broadcast ? 0 : at.first;
    int64_t row = at.row;
    for (int axis = formula.rank - 2; axis > 0; --axis) {
      index += row % formula.extents[axis] * strides[axis];
      row /= formula.extents[axis];
    }
    const L values = load<L>(formula.inputs[input], index + row * strides[0], is_broadcast ? 1 : at.count);
    return is_broadcast ? splat<L>(values[0]) : values;
  }

  static ORTRAIN_DEVICE T lane_of(Opcode opcode, const FormulaStep& step, const L* slots, int i) {
    const auto operand = [&](int which) { return which < arity(opcode) ? slots[step.operands[which]][i] : T{}; };
    return evaluate<T>(opcode, operand(0), operand(1), operand(2), static_cast<T>(step.immediate));
  }

  template <Opcode kOpcode>
  static ORTRAIN_DEVICE void apply(const FormulaStep& step, L* slots) {
    L result;
    ORTRAIN_FOR_LANES(i, L::kCount) result[i] = lane_of(kOpcode, step, slots, i);
    slots[step.slot] = result;
  }

  // Cheap opcodes are decoded once a packet. The others cost more than their decoding, and are compiled only once.
  static ORTRAIN_DEVICE void compute(const FormulaStep& step, L* slots) {
    switch (step.opcode) {
      case Opcode::constant:
        return apply<Opcode::constant>(step, slots);
      case Opcode::rectify:
        return apply<Opcode::rectify>(step, slots);
      case Opcode::add:
        return apply<Opcode::add>(step, slots);
      case Opcode::subtract:
        return apply<Opcode::subtract>(step, slots);
      case Opcode::multiply:
        return apply<Opcode::multiply>(step, slots);
      case Opcode::less:
        return apply<Opcode::less>(step, slots);
      case Opcode::select:
        return apply<Opcode::select>(step, slots);
      default:
        ORTRAIN_KEEP_LOOP for (int i = 0; i < L::kCount; ++i) {
          slots[step.slot][i] = lane_of(step.opcode, step, slots, i);
        }
    }
  }

  static ORTRAIN_DEVICE void run(const Formula& formula, int64_t index) {
    const int64_t length = formula.extents[formula.rank - 1];
    const Place at(index, length);
    L slots[kSlots];
    for (int i = 0; i < formula.step_count; ++i) {
      const FormulaStep& step = formula.steps[i];
      if (step.opcode == Opcode::input) {
        slots[step.slot] = fetch(formula, step.operands[0], at);
      } else {
        compute(step, slots);
      }
    }
    ORTRAIN_KEEP_LOOP for (int i = 0; i < formula.output_count; ++i) {
      store(formula.outputs[i], at.row * length + at.first, at.count, slots[formula.output_slots[i]]);
    }
  }
};

}  // namespace

void enqueue(const Formula& formula, cudaStream_t stream) {
  const int64_t length = formula.extents[formula.rank - 1];
  const int64_t rows = product(formula.extents, formula.rank - 1);
  if (formula.in_packets) {
    launch_each<Interpret<Packet, kPacketSlots>>(formula, rows * ceil_div(length, kPacket), stream);
  } else {
    launch_each<Interpret<Single, kMaxTerms>>(formula, rows * length, stream);
  }
}

}  // namespace ortrain::cuda
