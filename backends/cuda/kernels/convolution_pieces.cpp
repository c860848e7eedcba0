#include "backends/cuda/kernels/convolution_pieces.h"

#include <algorithm>
#include <numeric>

#include "runtime/units.h"

namespace ortrain::cuda {
namespace {

using Pass = ConvolutionProblem::Pass;

// From 2^31 on, cuDNN silently offers only an engine without tensor cores.
constexpr int64_t kMostElements = (int64_t{1} << 31) - 1;
// Pieces of this size still fill the largest GPU many times over.
constexpr int64_t kMostStagedBytes = 256 * kMiB;
// Beyond this many pieces, the launches cost more than the workspace that they save is worth.
constexpr size_t kMostPiecesForLimit = 64;

// What the windows of some positions of the strided side cover, padding included.
Range covered(const WindowAxis& axis, Range strided) {
  return {strided.begin * axis.stride - axis.pad, (strided.end - 1) * axis.stride - axis.pad + axis.span()};
}

// cuDNN takes no empty tensor, so windows that hold only padding get zeros to look at.
Range dense_for(const WindowAxis& axis, Range strided, Range held) {
  const Range wanted = covered(axis, strided);
  const Range there = intersect(wanted, held);
  return there.empty() ? wanted : there;
}

// cuDNN takes no negative padding: the dense side must begin within the first window, and end less than a stride after
// the last. Positions that this adds are outside the tensor or touch nothing of `dense`.
Range strided_for(const WindowAxis& axis, Range dense, Range held) {
  const int64_t latest_begin = floor_div(dense.begin + axis.pad, axis.stride);
  const int64_t earliest_end = ceil_div(dense.end + axis.pad - axis.span() + 1, axis.stride);
  Range range = intersect(axis.strided_range(dense, held.end), held);
  if (range.empty()) range = {latest_begin, latest_begin + 1};
  return {std::min(range.begin, latest_begin), std::max(range.end, earliest_end)};
}

class Cutter {
 public:
  Cutter(const ConvolutionTask& task, int64_t most_pixels) : task_(task), most_pixels_(most_pixels) {}

  // Outer axes go first, which keeps the pieces of the result contiguous.
  void cut(const Region& part, size_t axis, std::vector<ConvolutionPiece>& pieces) const {
    if (axis == part.size() || fits(part)) return pieces.push_back(piece_for(part));
    const Range range = part[axis];
    if (range.size() == 1) return cut(part, axis + 1, pieces);
    Region slice = part;
    int64_t length = 1;
    for (int64_t too_long = range.size(); too_long - length > 1;) {
      const int64_t middle = std::midpoint(length, too_long);
      slice[axis].begin = range.begin + (range.size() - middle) / 2;  // Away from the edges, the halo is on both sides.
      slice[axis].end = slice[axis].begin + middle;
      (fits(slice) ? length : too_long) = middle;
    }
    length = ceil_div(range.size(), ceil_div(range.size(), length));
    for (int64_t begin = range.begin; begin < range.end; begin += length) {
      slice[axis] = {begin, std::min(begin + length, range.end)};
      cut(slice, axis, pieces);
    }
  }

 private:
  PieceSide side_for(const ConvolutionSide& side, const Region& region) const {
    if (task_.can_skip_staging(side) && contains(side.held, region) && is_contiguous(region, side.held)) {
      return {.region = region, .first = offset_of(region, side.held) * side.channels};
    }
    return {.region = region, .staged_bytes = element_count(region) * task_.padded(side) * size_of(task_.dtype)};
  }

  ConvolutionPiece piece_for(const Region& part) const {
    Region dense = part;
    Region strided = part;
    for (size_t axis = 1; axis < part.size(); ++axis) {
      const WindowAxis& along = task_.window[axis - 1];
      if (task_.pass == Pass::input_gradient) {
        strided[axis] = strided_for(along, part[axis], task_.strided.held[axis]);
      } else {
        dense[axis] = dense_for(along, part[axis], task_.dense.held[axis]);
      }
    }
    return {side_for(task_.dense, dense), side_for(task_.strided, strided)};
  }

  bool fits(const Region& part) const {
    const ConvolutionPiece piece = piece_for(part);
    return element_count(part) <= most_pixels_ &&
           piece.dense.staged_bytes + piece.strided.staged_bytes <= kMostStagedBytes &&
           element_count(piece.dense.region) * task_.padded(task_.dense) <= kMostElements &&
           element_count(piece.strided.region) * task_.padded(task_.strided) <= kMostElements;
  }

  const ConvolutionTask& task_;
  int64_t most_pixels_;
};

ConvolutionProblem problem_for(const ConvolutionTask& task, const ConvolutionPiece& piece) {
  const int64_t size = size_of(task.dtype);
  ConvolutionProblem problem{
      .pass = task.pass,
      .dtype = task.dtype,
      .dense = shape_of(piece.dense.region),
      .strided = shape_of(piece.strided.region),
      .weight = task.padded_weight(),
      .accumulate = task.accumulate,
      .alignment = std::gcd(kOperandAlignment, std::gcd(piece.dense.first, piece.strided.first) * size)};
  problem.dense.push_back(task.padded(task.dense));
  problem.strided.push_back(task.padded(task.strided));
  for (size_t axis = 1; axis <= task.window.size(); ++axis) {
    const WindowAxis& along = task.window[axis - 1];
    const Range windows = covered(along, piece.strided.region[axis]);
    problem.stride.push_back(along.stride);
    problem.dilation.push_back(along.dilation);
    problem.pad_before.push_back(piece.dense.region[axis].begin - windows.begin);
    problem.pad_after.push_back(std::max<int64_t>(0, windows.end - piece.dense.region[axis].end));
  }
  if (task.window.size() == 1) {
    for (Shape* shape : {&problem.dense, &problem.strided, &problem.weight}) shape->insert(shape->begin() + 1, 1);
    for (Shape* steps : {&problem.stride, &problem.dilation}) steps->insert(steps->begin(), 1);
    for (Shape* pads : {&problem.pad_before, &problem.pad_after}) pads->insert(pads->begin(), 0);
  }
  return problem;
}

const Region& tiled_region(const ConvolutionTask& task) {
  return task.pass == Pass::input_gradient ? task.dense.held : task.strided.held;
}

ConvolutionPieces cut_to_size(const ConvolutionTask& task, int64_t most_pixels, int64_t limit, bool is_last_resort,
                              EngineChooser& engines) {
  ConvolutionPieces result;
  Cutter(task, most_pixels).cut(tiled_region(task), 0, result.pieces);
  for (const ConvolutionPiece& piece : result.pieces) {
    result.dense_bytes = std::max(result.dense_bytes, round_up(piece.dense.staged_bytes, kBufferAlignment));
    result.strided_bytes = std::max(result.strided_bytes, round_up(piece.strided.staged_bytes, kBufferAlignment));
  }
  const int64_t engine_limit = limit - result.workspace_bytes();
  for (ConvolutionPiece& piece : result.pieces) {
    piece.plan = engines.choose(problem_for(task, piece), engine_limit, is_last_resort);
    result.engine_bytes = std::max(result.engine_bytes, round_up(piece.plan.workspace_bytes, kBufferAlignment));
  }
  return result;
}

ConvolutionPieces cut_to_fit(const ConvolutionTask& task, int64_t limit, bool is_last_resort, EngineChooser& engines) {
  const int64_t pixels = element_count(tiled_region(task));
  ConvolutionPieces best = cut_to_size(task, pixels, limit, is_last_resort, engines);
  while (best.workspace_bytes() > limit && 2 * best.pieces.size() <= kMostPiecesForLimit) {
    ConvolutionPieces finer =
        cut_to_size(task, ceil_div(pixels, 2 * std::ssize(best.pieces)), limit, is_last_resort, engines);
    const bool worthwhile =
        finer.workspace_bytes() <= limit || finer.workspace_bytes() * 5 < best.workspace_bytes() * 4;
    if (!worthwhile) break;
    best = std::move(finer);
  }
  return best;
}

}  // namespace

int64_t ConvolutionTask::padded(const ConvolutionSide& side) const {
  return groups == 1 ? round_up(side.channels, kOperandAlignment / size_of(dtype)) : side.channels;
}

Shape ConvolutionTask::padded_weight() const {
  Shape shape{padded(strided)};
  for (const WindowAxis& axis : window) shape.push_back(axis.size);
  shape.push_back(padded(dense) / groups);
  return shape;
}

std::string ConvolutionPieces::method() const {
  std::string name = text("cudnn engine {}", pieces.front().plan.engine);
  if (std::ranges::all_of(pieces, [](const ConvolutionPiece& piece) { return piece.plan.tensor_cores; })) {
    name += ", tensor cores";
  }
  return pieces.size() == 1 ? name : text("{}, {} pieces", name, pieces.size());
}

ConvolutionPieces cut_convolution(const ConvolutionTask& task, int64_t workspace_limit, EngineChooser& engines) {
  const int64_t limit = std::min(workspace_limit, kMostStagedBytes + kMostEngineWorkspace);
  // Smaller pieces of a good engine beat the generic one by far.
  ConvolutionPieces best = cut_to_fit(task, limit, false, engines);
  if (best.workspace_bytes() > limit) {
    ConvolutionPieces generic = cut_to_fit(task, limit, true, engines);
    if (generic.workspace_bytes() < best.workspace_bytes()) best = std::move(generic);
  }
  for (const ConvolutionPiece& piece : best.pieces) engines.note_kept({problem_for(task, piece), piece.plan});
  return best;
}

}  // namespace ortrain::cuda
