// Element-wise expressions, interpreted a block of elements at a time so that the values stay in the first cache.
#include "ops/elementwise.h"

#include <cstring>

#include "backends/cpu/catalogue.h"
#include "backends/cpu/channel_sums.h"
#include "backends/cpu/kernels/opcodes.h"
#include "backends/cpu/kernels/walk.h"

namespace ortrain::cpu {
namespace {

constexpr int64_t kBlock = 256;

template <typename Action>
void with_type(DType dtype, Action action) {
  if (dtype == DType::i64) return action(int64_t{});
  with_real_type(dtype, action);
}

template <typename From, typename To>
void convert(const From* from, int64_t step, int64_t count, To* to) {
  if (step == 0) {
    const auto value = static_cast<To>(*from);
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) to[i] = value;
  } else if (std::is_same_v<From, To> && count > 8) {
    std::memcpy(to, from, count * sizeof(To));
  } else {
    for (int64_t i = 0; i < count; ++i) to[i] = static_cast<To>(from[i]);
  }
}

Walk broadcast_walk(const Shape& shape, const Shape& extents) {
  Shape strides = packed_strides(shape);
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1) strides[axis] = 0;
  }
  return {extents, strides};
}

// T is the type that it computes in.
template <typename T>
class ElementwiseKernel final : public CpuKernel {
 public:
  ElementwiseKernel(const KernelRequest& request, const Device& device)
      : owner_(request.op),
        op_(op_of<Elementwise>(request)),
        size_(request.outputs[0].size()),
        strands_(strands_for(size_ * std::ssize(op_.expression.terms) / (2 * kGrain), device.threads)),
        workers_(std::min<int64_t>(device.threads, strands_)),
        registers_(reserve<T>(std::ssize(op_.expression.terms) * kBlock, workers_)) {
    for (const Operand& operand : request.inputs) {
      inputs_.push_back({operand.dtype, operand.size(), broadcast_walk(operand.shape(), request.outputs[0].shape())});
    }
    for (const Term& term : op_.expression.terms) varies_.push_back(varies(term));
  }

  std::string name() const override { return "interpreter"; }

 private:
  struct Source {
    DType dtype;
    int64_t size;
    Walk walk;
  };
  using Values = std::array<const T*, kMaxTerms>;

  bool varies(const Term& term) const {
    if (term.opcode == Opcode::input) return inputs_[static_cast<int>(term.immediate)].size > 1;
    return std::any_of(term.operands.begin(), term.operands.begin() + arity(term.opcode),
                       [&](int operand) { return varies_[operand]; });
  }

  void run(const KernelArguments& arguments, Team& team) const override {
    team.run(strands_, workers_, [&](int64_t strand, int worker) {
      const Range blocks = share(ceil_div(size_, kBlock), strands_, strand);
      Values values{};
      for (int64_t index = blocks.begin; index < blocks.end; ++index) {
        const Range elements = block(size_, kBlock, index);
        compute(arguments, elements, index == blocks.begin, registers_.in(arguments, worker), values);
        store(arguments, elements, values);
      }
    });
  }

  // Terms that are the same for every element are computed for the first block only.
  void compute(const KernelArguments& arguments, Range elements, bool first, T* registers, Values& values) const {
    const std::vector<Term>& terms = op_.expression.terms;
    for (int index = 0; index < std::ssize(terms); ++index) {
      if (!first && !varies_[index]) continue;
      const Term& term = terms[index];
      T* own = registers + index * kBlock;
      values[index] = own;
      if (term.opcode == Opcode::input) {
        values[index] = load(arguments, index, elements, own);
      } else {
        const auto [a, b, c] = term.operands;
        const int64_t count = std::is_same_v<T, float> ? round_up(elements.size(), kBlockMultiple) : elements.size();
        apply_term(term, values[a], values[b], values[c], count, own);
      }
    }
  }

  const T* load(const KernelArguments& arguments, int term, Range elements, T* own) const {
    const int number = static_cast<int>(op_.expression.terms[term].immediate);
    const Source& source = inputs_[number];
    // An input that is itself a result must be copied, since another result may overwrite it.
    if (source.dtype == kType && source.size == size_ && elements.size() == kBlock &&
        std::ranges::count(op_.expression.results, term) == 0) {
      return input<T>(arguments, number) + elements.begin;
    }
    with_type(source.dtype, [&]<typename From>(From) {
      source.walk.for_each_run(elements, [&](int64_t index, int64_t offset, int64_t count) {
        convert(input<From>(arguments, number) + offset, source.walk.step(), count, own + (index - elements.begin));
      });
    });
    std::fill(own + elements.size(), own + round_up(elements.size(), kBlockMultiple), T{1});
    return own;
  }

  void store(const KernelArguments& arguments, Range elements, const Values& values) const {
    for (int index = 0; index < std::ssize(op_.dtypes); ++index) {
      with_type(op_.dtypes[index], [&]<typename To>(To) {
        convert(values[op_.expression.results[index]], 1, elements.size(),
                output<To>(arguments, index) + elements.begin);
      });
    }
  }

  static constexpr DType kType = std::is_same_v<T, float> ? DType::f32 : DType::f64;

  OpPtr owner_;
  const Elementwise& op_;
  int64_t size_;
  int64_t strands_;
  int workers_;
  Scratch<T> registers_;
  std::vector<Source> inputs_;
  std::vector<bool> varies_;
};

}  // namespace

KernelPtr make_elementwise(const KernelRequest& request, const Device& device) {
  const auto is_double = [](const Operand& operand) { return operand.dtype == DType::f64; };
  if (std::ranges::any_of(request.inputs, is_double) || std::ranges::any_of(request.outputs, is_double)) {
    return std::make_shared<ElementwiseKernel<double>>(request, device);
  }
  return std::make_shared<ElementwiseKernel<float>>(request, device);
}

}  // namespace ortrain::cpu
