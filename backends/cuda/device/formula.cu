#include "backends/cuda/device/formula.h"

#include "backends/cuda/device/columns.cuh"

namespace ortrain::cuda {
namespace {

template <typename L, int kSlots>
struct Interpret {
  using T = typename L::Element;
  struct Place {
    int64_t row;
    int64_t first;
    int count;
  };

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

  static ORTRAIN_DEVICE void fill_slots(const Formula& formula, const Place& at, L* slots) {
    for (int i = 0; i < formula.step_count; ++i) {
      const FormulaStep& step = formula.steps[i];
      if (step.opcode == Opcode::input) {
        slots[step.slot] = fetch(formula, step.operands[0], at);
      } else {
        compute(step, slots);
      }
    }
  }

  static ORTRAIN_DEVICE void run(const Formula& formula, int64_t index) {
    const int64_t length = formula.extents[formula.rank - 1];
    const RowPacket<L::kCount> at(index, length);
    L slots[kSlots];
    fill_slots(formula, {at.row, at.first, at.count}, slots);
    ORTRAIN_KEEP_LOOP for (int i = 0; i < formula.output_count; ++i) {
      store(formula.outputs[i], at.row * length + at.first, at.count, slots[formula.output_slots[i]]);
    }
  }
};

struct SumFormula {
  static_assert(SliceSums::kMost == kMaxExpressionResults);
  static constexpr int kMost = SliceSums::kMost;

  struct Shared {
    float sums[kMost][kBlock];
  };

  static ORTRAIN_DEVICE void gather(const SummedFormula& work, int64_t block, int thread, Shared& shared) {
    const Column column(work.shape, block, thread, 1);
    if (column.count == 0) return;
    float sums[kMost] = {};
    OneFloat slots[kMaxTerms];
    for (int64_t pixel = column.first; pixel < column.end; pixel += column.step) {
      Interpret<OneFloat, kMaxTerms>::fill_slots(work.formula, {pixel, column.channel, 1}, slots);
      ORTRAIN_FOR_LANES(i, kMost) {
        if (i < work.sums.count) sums[i] += slots[work.formula.output_slots[i]][0];
      }
    }
    ORTRAIN_FOR_LANES(i, kMost) shared.sums[i][thread] = sums[i];
  }

  static ORTRAIN_DEVICE void finish(const SummedFormula& work, int64_t block, int thread, Shared& shared) {
    const Columns& shape = work.shape;
    const Column column(shape, block, thread, 1);
    for (int which = column.row; which < work.sums.count && column.count > 0; which += shape.rows) {
      double total = 0;
      for (int row = 0; row < shape.rows; ++row)
        total += shared.sums[which][row * shape.columns + thread % shape.columns];
      write(work.sums.partial(shape, column.sample, column.slice, which, column.channel), total);
    }
  }
};

}  // namespace

void enqueue(const SummedFormula& summed, cudaStream_t stream) {
  launch_blocks<SumFormula>(summed, summed.shape.blocks(), stream);
  join_slices(summed.shape, summed.sums, stream);
}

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
