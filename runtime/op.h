// What a primitive must answer: its output types, its gradient, and how it splits.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "runtime/shape.h"
#include "runtime/tensor.h"

namespace ortrain {

class GradientBuilder;

// How partial results become the whole one.
enum class Combiner { sum, max, min };

// For each axis of an operand, the axis of the domain that it follows. An operand's axis is a whole multiple of the
// domain's, unless the op overrides reads(). Where it follows none, every part of the domain touches all of it.
using AxisLinks = std::vector<int>;
inline constexpr int kNoAxis = -1;

// The space that an op's work is spread over. Any box of it, called a part, can be computed by itself.
// An axis that an output does not follow is reduced: parts that differ along it give partial results.
// An axis that must stay whole is simply not in the domain, and an op with no axes cannot be split.
struct Domain {
  Shape extents;
  std::vector<AxisLinks> inputs;
  std::vector<AxisLinks> outputs;
};

// What mixed precision may do with an op's outputs.
enum class Narrowing {
  never,       // They keep their types.
  follows,     // They may be narrow where an input is.
  moves,       // The op cannot convert, so its operands are all narrow or none is.
  multiplies,  // It runs on tensor cores, which makes narrow operands worth having.
};

// What an input is to mixed precision. Only activations are stored narrow.
enum class InputRole {
  activation,
  weight,     // The op is given a narrow copy.
  broadcast,  // Small, and of any type.
  parameter,  // A bias, a scale or a shift, which must be f32.
};

struct Signature {
  std::vector<TensorType> inputs;
  std::vector<TensorType> outputs;
};

// Ops are immutable and always describe the unsplit computation. A kernel is made for an op together with the regions
// of its operands (see backend.h), so padding, phase and position follow from global coordinates.
class Op {
 public:
  virtual ~Op() = default;

  virtual std::string name() const = 0;
  // The name and every attribute, for printing.
  virtual std::string describe() const { return name(); }

  // Throws an Error, without the node's name, if the inputs do not suit the op.
  virtual std::vector<TensorType> infer(const std::vector<TensorType>& inputs) const = 0;

  // Adds the nodes that compute the inputs' gradients. Ops that only appear after differentiation keep the default,
  // which is an internal error.
  virtual void differentiate(GradientBuilder& builder) const;

  virtual Domain domain(const Signature& signature) const = 0;
  // The region of an input that a part of the domain depends on. It lies inside the input, and may be empty.
  // Along each axis it depends only on the part's range along the axis that it follows.
  virtual Region reads(const Signature& signature, const Domain& domain, int input, const Region& part) const;
  // Given those regions for all inputs: what besides the operands' shapes settles a part's kernel, such as its local
  // padding. Parts that agree in it can run one kernel, unless the op depends on where they lie.
  virtual Shape local_form(const Region& /*part*/, const std::vector<Region>& /*reads*/) const { return {}; }
  virtual bool depends_on_position() const { return false; }
  virtual Combiner combiner() const { return Combiner::sum; }

  // Arithmetic of the direct method over the whole domain.
  virtual double flops(const Signature& signature) const;
  // Whether the op costs about as much as reading its inputs, so that running it again beats keeping its result.
  virtual bool is_cheap() const { return true; }
  // Whether the only output is the only input's bytes under another shape. Such an op needs no kernel.
  virtual bool is_view() const { return false; }
  // Whether kernels work when the output and the input, of one type and region, are the same memory.
  virtual bool may_overwrite(int /*output*/, int /*input*/) const { return false; }

  virtual Narrowing narrowing() const { return Narrowing::never; }
  virtual InputRole role(const Signature& /*signature*/, int /*input*/) const { return InputRole::activation; }
};

using OpPtr = std::shared_ptr<const Op>;

// The region of an operand with the given links that a part of the domain touches.
Region linked_region(const Shape& shape, const AxisLinks& links, const Shape& extents, const Region& part);
// The part of an output that a part of the domain writes, and the least part that writes a given region of it.
Region writes(const Signature& signature, const Domain& domain, int output, const Region& part);
Region part_writing(const Signature& signature, const Domain& domain, int output, const Region& region);
// Whether a part gives only a partial result for the output.
bool is_partial(const Domain& domain, int output, const Region& part);

// Links of an operand that has the domain's rank and is broadcast along the axes where its extent differs.
AxisLinks broadcast_links(const Shape& shape, const Shape& extents);
// The domain of an op whose operands all relate to `extents` by broadcast_links().
Domain broadcast_domain(const Signature& signature, const Shape& extents);
// The domain of an op that cannot be split.
Domain whole_domain(const Signature& signature);

}  // namespace ortrain
