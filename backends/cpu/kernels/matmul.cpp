// Matrix products by oneDNN, in bands of the result's rows.
#include "ops/matmul.h"

#include <optional>

#include "backends/cpu/kernel.h"
#include "backends/cpu/onednn.h"

namespace ortrain::cpu {
namespace {

class MatMulKernel final : public CpuKernel {
 public:
  MatMulKernel(const KernelRequest& request, const Device& device, const MatMul& op)
      : op_(op), a_(request.inputs[0].shape()), b_(request.inputs[1].shape()), result_(request.outputs[0].shape()) {
    rows_ = result_[result_.size() - 2];
    columns_ = result_.back();
    depth_ = a_[a_.size() - (op.transpose_a ? 2 : 1)];
    matrices_ = element_count(result_) / (rows_ * columns_);
    constexpr int64_t kLeastBand = 32;
    band_ = std::min(rows_, std::max(kLeastBand, ceil_div(rows_, ceil_div(2 * device.threads - 1, matrices_))));
    full_.emplace(describe(band_));
    if (rows_ % band_ != 0) last_.emplace(describe(rows_ % band_));
    const int64_t bytes = std::max(full_->scratch_bytes(), last_ ? last_->scratch_bytes() : 0);
    workers_ = affordable_workers(request, device, bytes);
    scratch_ = reserve<std::byte>(bytes, workers_);
  }

  std::string name() const override { return "oneDNN " + full_->method(); }

 private:
  Primitive::Describe describe(int64_t rows) const {
    return [this, rows](const dnnl::engine& engine, const dnnl::primitive_attr& attributes) {
      return dnnl::matmul::primitive_desc(
          engine, float_layout({rows, depth_}, op_.transpose_a ? Shape{1, rows_} : Shape{depth_, 1}),
          float_layout({depth_, columns_}, op_.transpose_b ? Shape{1, depth_} : Shape{columns_, 1}),
          float_layout({rows, columns_}, {columns_, 1}), attributes);
    };
  }

  // Where the operand's matrix for one of the result's starts.
  int64_t matrix_offset(const Shape& operand, int64_t matrix) const {
    int64_t offset = 0;
    int64_t stride = operand.back() * operand[operand.size() - 2];
    for (int64_t axis = std::ssize(operand) - 3; axis >= 0; --axis) {
      if (operand[axis] > 1) offset += matrix % result_[axis] * stride;
      matrix /= result_[axis];
      stride *= operand[axis];
    }
    return offset;
  }

  void run(const KernelArguments& arguments, Team& team) const override {
    const int64_t bands = ceil_div(rows_, band_);
    team.run(matrices_ * bands, workers_, [&](int64_t task, int worker) {
      const int64_t matrix = task / bands;
      const Range rows = block(rows_, band_, task % bands);
      const float* a = input(arguments, 0) + matrix_offset(a_, matrix) + rows.begin * (op_.transpose_a ? 1 : depth_);
      const Primitive& product = rows.size() == band_ ? *full_ : *last_;
      product.run({{DNNL_ARG_SRC, a},
                   {DNNL_ARG_WEIGHTS, input(arguments, 1) + matrix_offset(b_, matrix)},
                   {DNNL_ARG_DST, output(arguments) + (matrix * rows_ + rows.begin) * columns_}},
                  scratch_.in(arguments, worker));
    });
  }

  MatMul op_;
  Shape a_;
  Shape b_;
  Shape result_;
  int64_t rows_;
  int64_t columns_;
  int64_t depth_;
  int64_t matrices_;
  int64_t band_;
  std::optional<Primitive> full_;
  std::optional<Primitive> last_;
  int workers_;
  Scratch<std::byte> scratch_;
};

}  // namespace

KernelPtr make_matmul(const KernelRequest& request, const Device& device) {
  return std::make_shared<MatMulKernel>(request, device, op_of<MatMul>(request));
}

}  // namespace ortrain::cpu
