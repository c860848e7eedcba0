// A fixed linear map along each axis. Resizing, padding, slicing, gathering, tiling and average pooling are all this
// one primitive, and so is each one's gradient: the same with the maps transposed.
#pragma once

#include <memory>

#include "runtime/graph.h"

namespace ortrain {

struct Tap {
  int64_t source = 0;
  float weight = 1;
};

// A sparse matrix by rows: output position i is the weighted sum over taps[starts[i]] to taps[starts[i + 1] - 1].
struct AxisMap {
  explicit AxisMap(int64_t input_extent) : input_extent(input_extent) {}
  // Position i copies sources[i]; a negative source means no tap.
  static AxisMap picking(int64_t input_extent, const std::vector<int64_t>& sources);

  int64_t input_extent;
  std::vector<int64_t> starts{0};
  std::vector<Tap> taps;

  // Appends an output position. Taps of one source are merged, and those of weight zero dropped.
  void append(std::vector<Tap> position);
  int64_t output_extent() const { return std::ssize(starts) - 1; }
  bool is_identity() const;
  AxisMap transposed() const;
  // The least range that holds the taps of the given positions.
  Range sources_of(Range positions) const;
  // The map between two ranges, each counted from its own beginning: what a kernel needs.
  AxisMap restricted(Range positions, Range sources) const;
};

// An output element is the sum, over every choice of one tap along each axis, of the input there times the weights.
// Where some axis has no tap it is `fill`. Any element type but i64; f64 is summed in double.
class Resample final : public Op {
 public:
  // One map an axis; null for an axis that is left alone.
  using Maps = std::vector<std::shared_ptr<const AxisMap>>;

  explicit Resample(Maps maps, float fill = 0) : maps(std::move(maps)), fill(fill) {}

  Maps maps;
  float fill;

  std::string name() const override { return "Resample"; }
  std::string describe() const override;
  std::vector<TensorType> infer(const std::vector<TensorType>& inputs) const override;
  void differentiate(GradientBuilder& builder) const override;
  Domain domain(const Signature& signature) const override;
  Region reads(const Signature& signature, const Domain& domain, int input, const Region& part) const override;
  Shape local_form(const Region& part, const std::vector<Region>& reads) const override;
  bool depends_on_position() const override { return true; }
  Narrowing narrowing() const override { return Narrowing::follows; }
};

// Adds no node if all maps are null or identities.
ValueId resample(Graph& graph, ValueId x, Resample::Maps maps, float fill = 0);
ValueId crop(Graph& graph, ValueId x, const Region& region);

enum class PadMode { constant, reflect, edge, wrap };
// Where position `index` of an endlessly padded axis comes from; -1 for the constant.
int64_t padded_source(int64_t index, int64_t extent, PadMode mode);
// Negative amounts crop.
ValueId pad(Graph& graph, ValueId x, const Shape& before, const Shape& after, PadMode mode, float fill = 0);

}  // namespace ortrain
