// Attention and its gradient, a block of one head's queries at a time. Their scores stay in the worker's cache.
#include "ops/attention.h"

#include "backends/cpu/convolution/gradient_shares.h"
#include "backends/cpu/kernel.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/attention.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ortrain::cpu::HWY_NAMESPACE {
namespace {

void copy_rows(Matrix<const float> from, int64_t rows, int64_t columns, Matrix<float> to) {
  for (int64_t row = 0; row < rows; ++row) {
    for_each_vector(columns, [&](int64_t i, auto lanes) ORTRAIN_INLINE {
      lanes.store(lanes.load(from.data + row * from.row_stride + i), to.data + row * to.row_stride + i);
    });
  }
}

// Of at most a block of rows. Each stage takes all of them, so that their chains of dependent steps overlap.
void take_softmax(Matrix<float> scores, int64_t rows, int64_t keys, float scale) {
  const Floats factor = splat(scale * kLog2E);
  float of_row[4 * kRowMultiple];
  for (int64_t row = 0; row < rows; ++row) {
    const float* x = scores.data + row * scores.row_stride;
    Floats top = splat(-INFINITY);
    for_each_vector(keys, [&](int64_t i, auto lanes) ORTRAIN_INLINE {
      top = hn::IfThenElse(hn::FirstN(kFloats, lanes.count), hn::Max(top, hn::Mul(lanes.load(x + i), factor)), top);
    });
    of_row[row] = hn::ReduceMax(kFloats, top);
  }
  for (int64_t row = 0; row < rows; ++row) {
    float* x = scores.data + row * scores.row_stride;
    of_row[row] = hn::GetLane(sum_of_run(keys, [&](int64_t i, auto lanes) ORTRAIN_INLINE {
      const Floats below = hn::Sub(hn::Mul(lanes.load(x + i), factor), splat(of_row[row]));
      const Floats power = hn::IfThenElse(hn::IsNaN(below), below, exp2_of_negative(hn::Min(below, splat(0))));
      lanes.store(power, x + i);
      return power;
    }));
  }
  for (int64_t row = 0; row < rows; ++row) {
    float* x = scores.data + row * scores.row_stride;
    const Floats share = splat(1 / of_row[row]);
    for_each_vector(
        keys, [&](int64_t i, auto lanes) ORTRAIN_INLINE { lanes.store(hn::Mul(lanes.load(x + i), share), x + i); });
  }
}

// From the gradients of the weights to those of the scores, in place. Both are laid out alike.
void pass_through_softmax(const float* weights, Matrix<float> gradients, int64_t rows, int64_t keys, float scale) {
  for (int64_t row = 0; row < rows; ++row) {
    const float* p = weights + row * gradients.row_stride;
    float* g = gradients.data + row * gradients.row_stride;
    const Floats level = sum_of_run(
        keys, [&](int64_t i, auto lanes) ORTRAIN_INLINE { return hn::Mul(lanes.load(p + i), lanes.load(g + i)); });
    for_each_vector(keys, [&](int64_t i, auto lanes) ORTRAIN_INLINE {
      lanes.store(hn::Mul(hn::Mul(lanes.load(p + i), splat(scale)), hn::Sub(lanes.load(g + i), level)), g + i);
    });
  }
}

}  // namespace
}  // namespace ortrain::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ortrain::cpu {
namespace {

HWY_EXPORT(copy_rows);
HWY_EXPORT(take_softmax);
HWY_EXPORT(pass_through_softmax);

// The sizes of a part. Its heads are counted over all its samples.
struct Sizes {
  explicit Sizes(const KernelRequest& request)
      : heads_per_sample(request.inputs[0].region[2].size()),
        heads(request.inputs[0].region[0].size() * heads_per_sample),
        queries(request.inputs[0].region[1].size()),
        keys(request.inputs[1].whole[1]),
        depth(request.inputs[1].whole[3]),
        width(request.inputs[2].whole[3]),
        // Long rows an odd number of lines apart spread over the cache's sets.
        key_stride(keys <= kPanel ? kPanel : padded(keys) | kLine),
        block(std::clamp<int64_t>(kCacheBytes / 2 / sizeof(float) / key_stride / kRowMultiple * kRowMultiple,
                                  kRowMultiple, 4 * kRowMultiple)) {}

  // A head's rows of a tensor [samples, tokens, heads, columns], from the token `first` on.
  template <typename T>
  Matrix<T> rows(T* tensor, int64_t tokens, int64_t columns, int64_t head, int64_t first = 0) const {
    return {
        tensor + ((head / heads_per_sample * tokens + first) * heads_per_sample + head % heads_per_sample) * columns,
        heads_per_sample * columns};
  }

  int64_t heads_per_sample;
  int64_t heads;
  int64_t queries;
  int64_t keys;
  int64_t depth;
  int64_t width;
  int64_t key_stride;
  int64_t block;  // Of queries.
};

Matrix<const float> readable(Matrix<float> matrix) { return {matrix.data, matrix.row_stride}; }

void copy(Matrix<const float> from, int64_t rows, int64_t columns, Matrix<float> to) {
  HWY_DYNAMIC_DISPATCH(copy_rows)(from, rows, columns, to);
}

void copy_transposed(Matrix<const float> from, int64_t rows, int64_t columns, Matrix<float> to) {
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t i = 0; i < columns; ++i) to.data[i * to.row_stride + row] = from.data[row * from.row_stride + i];
  }
}

void multiply_in_panels(const Product& product) {
  Lookahead none;
  for (int64_t first = 0; first < product.depth; first += kPanel) multiply(product.panel_of_depth(first), none);
}

// What both directions share. A task takes a strand of one head's queries.
class AttentionBase : public CpuKernel {
 public:
  std::string name() const override { return "blocks of queries"; }

 protected:
  AttentionBase(const KernelRequest& request, const Device& device, float scale)
      : sizes_(request),
        scale_(scale),
        strands_(std::min(ceil_div(2 * device.threads - 1, sizes_.heads), ceil_div(sizes_.queries, sizes_.block))),
        workers_(affordable_workers(
            request, device, (2 * (sizes_.block + sizes_.depth) + sizes_.width) * sizes_.key_stride * sizeof(float))),
        keys_transposed_(reserve<float>(sizes_.depth * sizes_.key_stride, workers_)),
        weights_(reserve<float>(sizes_.block * sizes_.key_stride, workers_)),
        results_(reserve<float>(sizes_.block * padded(std::max(sizes_.depth, sizes_.width)), workers_)) {}

  // Calls visit(queries, their rows, their weights) for each block of the task.
  template <typename Visit>
  void for_each_block(const KernelArguments& arguments, int64_t task, int worker, Visit visit) const {
    const Sizes& n = sizes_;
    const int64_t head = task / strands_;
    const Matrix<float> keys{keys_transposed_.in(arguments, worker), n.key_stride};
    const Matrix<float> weights{weights_.in(arguments, worker), n.key_stride};
    copy_transposed(n.rows(input(arguments, 1), n.keys, n.depth, head), n.keys, n.depth, keys);
    const Range blocks = share(ceil_div(n.queries, n.block), strands_, task % strands_);
    for (int64_t index = blocks.begin; index < blocks.end; ++index) {
      const Range queries = block(n.queries, n.block, index);
      const Matrix<const float> rows = n.rows(input(arguments, 0), n.queries, n.depth, head, queries.begin);
      multiply_in_panels({queries.size(), n.keys, n.depth, rows, readable(keys), weights});
      HWY_DYNAMIC_DISPATCH(take_softmax)(weights, queries.size(), n.keys, scale_);
      visit(queries, rows, readable(weights));
    }
  }

  // to = a * b, where `a` has a column for each key and the rows of `to` are not padded.
  void multiply_into(const KernelArguments& arguments, int worker, int64_t rows, int64_t columns, Matrix<const float> a,
                     Matrix<const float> b, Matrix<float> to) const {
    if (columns == padded(columns)) return multiply_in_panels({rows, columns, sizes_.keys, a, b, to});
    const Matrix<float> results{results_.in(arguments, worker), padded(columns)};
    multiply_in_panels({rows, columns, sizes_.keys, a, b, results});
    copy(readable(results), rows, columns, to);
  }

  Sizes sizes_;
  float scale_;
  int64_t strands_;
  int workers_;

 private:
  Scratch<float> keys_transposed_;
  Scratch<float> weights_;
  Scratch<float> results_;
};

class AttentionKernel final : public AttentionBase {
 public:
  AttentionKernel(const KernelRequest& request, const Device& device)
      : AttentionBase(request, device, op_of<Attention>(request).scale),
        values_(reserve<float>(sizes_.keys * padded(sizes_.width), workers_)) {}

 private:
  void run(const KernelArguments& arguments, Team& team) const override {
    const Sizes& n = sizes_;
    team.run(n.heads * strands_, workers_, [&](int64_t task, int worker) {
      const int64_t head = task / strands_;
      const Matrix<float> values{values_.in(arguments, worker), padded(n.width)};
      copy(n.rows(input(arguments, 2), n.keys, n.width, head), n.keys, n.width, values);
      for_each_block(arguments, task, worker,
                     [&](Range queries, Matrix<const float> /*rows*/, Matrix<const float> weights) {
                       multiply_into(arguments, worker, queries.size(), n.width, weights, readable(values),
                                     n.rows(output(arguments), n.queries, n.width, head, queries.begin));
                     });
    });
  }

  Scratch<float> values_;
};

// Each task sums the gradients of its head's keys and values by itself, and the strands are added in order.
class AttentionGradientKernel final : public AttentionBase {
 public:
  AttentionGradientKernel(const KernelRequest& request, const Device& device)
      : AttentionBase(request, device, op_of<AttentionGradient>(request).scale),
        keys_(reserve<float>(sizes_.keys * padded(sizes_.depth), workers_)),
        values_transposed_(reserve<float>(sizes_.width * sizes_.key_stride, workers_)),
        gradients_(reserve<float>(sizes_.block * sizes_.key_stride, workers_)),
        rows_(reserve<float>(sizes_.block * padded(std::max(sizes_.depth, sizes_.width)), workers_)),
        key_sums_(reserve<float>(sizes_.keys * padded(sizes_.depth), sizes_.heads * strands_)),
        value_sums_(reserve<float>(sizes_.keys * padded(sizes_.width), sizes_.heads * strands_)) {}

 private:
  void run(const KernelArguments& arguments, Team& team) const override {
    team.run(sizes_.heads * strands_, workers_, [&](int64_t task, int worker) { run_task(arguments, task, worker); });
    team.run_ranges(sizes_.heads, 1, [&](Range head) {
      join_strands(arguments, head.begin, key_sums_, sizes_.depth, output(arguments, 1));
      join_strands(arguments, head.begin, value_sums_, sizes_.width, output(arguments, 2));
    });
  }

  void run_task(const KernelArguments& arguments, int64_t task, int worker) const {
    const Sizes& n = sizes_;
    const int64_t head = task / strands_;
    const Matrix<float> keys{keys_.in(arguments, worker), padded(n.depth)};
    const Matrix<float> values{values_transposed_.in(arguments, worker), n.key_stride};
    const Matrix<float> gradients{gradients_.in(arguments, worker), n.key_stride};
    copy(n.rows(input(arguments, 1), n.keys, n.depth, head), n.keys, n.depth, keys);
    copy_transposed(n.rows(input(arguments, 2), n.keys, n.width, head), n.keys, n.width, values);
    bool is_begun = false;
    for_each_block(arguments, task, worker, [&](Range queries, Matrix<const float> rows, Matrix<const float> weights) {
      const int64_t count = queries.size();
      const auto add_by_key = [&](Matrix<const float> by_key, Matrix<const float> by_column, int64_t columns,
                                  float* sums) {
        const Matrix<float> staged{rows_.in(arguments, worker), padded(columns)};
        copy(by_column, count, columns, staged);
        multiply_in_panels({n.keys, columns, count, by_key, readable(staged), {sums, padded(columns)}, is_begun, true});
      };
      const Matrix<const float> dy = n.rows(input(arguments, 3), n.queries, n.width, head, queries.begin);
      add_by_key(weights, dy, n.width, value_sums_.in(arguments, task));
      multiply_in_panels({count, n.keys, n.width, dy, readable(values), gradients});
      HWY_DYNAMIC_DISPATCH(pass_through_softmax)(weights.data, gradients, count, n.keys, scale_);
      add_by_key(readable(gradients), rows, n.depth, key_sums_.in(arguments, task));
      multiply_into(arguments, worker, count, n.depth, readable(gradients), readable(keys),
                    n.rows(output(arguments), n.queries, n.depth, head, queries.begin));
      is_begun = true;
    });
  }

  void join_strands(const KernelArguments& arguments, int64_t head, const Scratch<float>& sums, int64_t columns,
                    float* result) const {
    float* total = sums.in(arguments, head * strands_);
    for (int64_t strand = 1; strand < strands_; ++strand) {
      add_floats(sums.in(arguments, head * strands_ + strand), sizes_.keys * padded(columns), total);
    }
    copy({total, padded(columns)}, sizes_.keys, columns, sizes_.rows(result, sizes_.keys, columns, head));
  }

  Scratch<float> keys_;
  Scratch<float> values_transposed_;
  Scratch<float> gradients_;
  Scratch<float> rows_;
  Scratch<float> key_sums_;
  Scratch<float> value_sums_;
};

}  // namespace

KernelPtr make_attention(const KernelRequest& request, const Device& device) {
  return std::make_shared<AttentionKernel>(request, device);
}

KernelPtr make_attention_gradient(const KernelRequest& request, const Device& device) {
  return std::make_shared<AttentionGradientKernel>(request, device);
}

}  // namespace ortrain::cpu
#endif
