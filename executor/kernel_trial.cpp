#include "executor/kernel_trial.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>
#include <optional>
#include <utility>

#include "compiler/lower/builder.h"
#include "ops/elementwise.h"
#include "ops/movement.h"
#include "runtime/error.h"
#include "runtime/random.h"

namespace ortrain {
namespace {

// No power of two is a multiple of it, so an index that wraps or slips by a packet meets other values.
constexpr int64_t kPeriod = 3;
// A multiple of the period at the usual strides, so that neighbouring blocks are alike.
constexpr int64_t kBlock = 12;
constexpr int64_t kSampleSide = 4;
constexpr int64_t kSampleChannels = 48;
constexpr size_t kMostBlocks = 256;
constexpr int64_t kMostHostElements = int64_t{1} << 26;
constexpr int64_t kLongestLibrarySum = 1 << 16;

DType widened(DType dtype) { return dtype == DType::bf16 || dtype == DType::f16 ? DType::f32 : dtype; }

// A formula names the types of its results itself.
OpPtr widened(const OpPtr& op) {
  const auto* formula = dynamic_cast<const Elementwise*>(op.get());
  if (formula == nullptr) return op;
  Elementwise wide = *formula;
  for (DType& dtype : wide.dtypes) dtype = widened(dtype);
  return std::make_shared<const Elementwise>(std::move(wide));
}

// Each index of a box, in row-major order.
template <typename Visit>
void for_each_index(const Region& box, const Visit& visit) {
  Shape at = origin_of(box);
  for (int64_t count = element_count(box); count > 0; --count) {
    visit(at);
    for (size_t axis = box.size(); axis-- > 0;) {
      if (++at[axis] < box[axis].end) break;
      at[axis] = box[axis].begin;
    }
  }
}

// Every type holds the values exactly. They keep away from 0 and are mostly positive, so that little cancels.
Tensor values_in(const Region& box, DType dtype, uint64_t key) {
  Tensor values(shape_of(box), dtype);
  int64_t index = 0;
  for_each_index(box, [&](const Shape& at) {
    uint64_t phase = 0;
    for (int64_t coordinate : at) phase = phase * kPeriod + coordinate % kPeriod;
    const uint64_t bits = subkey(key, phase);
    const double size = static_cast<double>(16 + bits % 48) / (dtype == DType::i64 ? 1 : 64);
    values.set(index++, !box.empty() && (bits >> 32) % 4 == 0 ? -size : size);
  });
  return values;
}

// The part of the domain that the request is for, if it is for one.
std::optional<Region> part_of(const KernelRequest& request, const Signature& signature, const Domain& domain) {
  Region part = whole(domain.extents);
  const auto narrow = [&](const Operand& operand, const AxisLinks& links, bool is_output) {
    for (size_t axis = 0; axis < links.size(); ++axis) {
      const int along = links[axis];
      if (along == kNoAxis || (!is_output && operand.whole[axis] != domain.extents[along])) continue;
      const int64_t ratio = std::max<int64_t>(1, operand.whole[axis] / domain.extents[along]);
      part[along] =
          intersect(part[along], {operand.region[axis].begin / ratio, ceil_div(operand.region[axis].end, ratio)});
    }
  };
  for (size_t i = 0; i < request.outputs.size(); ++i) narrow(request.outputs[i], domain.outputs[i], true);
  const auto matches = [&] {
    if (is_empty(part)) return false;
    const KernelRequest again = request_part(request.op, signature, domain, part);
    return std::ranges::equal(again.inputs, request.inputs, {}, &Operand::region, &Operand::region) &&
           std::ranges::equal(again.outputs, request.outputs, {}, &Operand::region, &Operand::region);
  };
  if (matches()) return part;
  // Only the inputs tell of the axes that are reduced.
  for (size_t i = 0; i < request.inputs.size(); ++i) narrow(request.inputs[i], domain.inputs[i], false);
  return matches() ? std::optional(part) : std::nullopt;
}

// The kernel's operands on the GPU, and its results there.
class RealRun {
 public:
  RealRun(const GpuKernel& kernel, Backend& gpus, int device)
      : kernel_(kernel), request_(kernel.request()), gpus_(gpus), device_(device), stream_(gpus.make_stream(device)) {
    for (int other = 0; other < device; ++other) local_ += gpus.devices()[other].rank == gpus.rank() ? 1 : 0;
  }

  // False if there is no room.
  bool launch(uint64_t seed) {
    int64_t end = 0;
    const auto place = [&](int64_t bytes) { return std::exchange(end, end + round_up(bytes, kBufferAlignment)); };
    Shape inputs;
    for (const Operand& input : request_.inputs) inputs.push_back(place(input.bytes()));
    for (const Operand& output : request_.outputs) outputs_.push_back(place(output.bytes()));
    const int64_t workspace = place(kernel_.workspace_bytes());
    const int64_t kept = place(kernel_.kept_bytes());
    try {
      memory_ = gpus_.allocate(device_, end);
    } catch (const Error&) {
      return false;
    }
    KernelArguments arguments{.workspace = memory_.get() + workspace, .kept = memory_.get() + kept};
    for (size_t i = 0; i < inputs.size(); ++i) {
      fill(request_.inputs[i], memory_.get() + inputs[i], subkey(seed, i));
      arguments.inputs.push_back(memory_.get() + inputs[i]);
    }
    // Or a result that is never written could be right from an earlier trial.
    for (size_t i = 0; i < outputs_.size(); ++i) {
      fill(request_.outputs[i], memory_.get() + outputs_[i], subkey(~seed, i));
      arguments.outputs.push_back(memory_.get() + outputs_[i]);
    }
    kernel_.launch(*stream_, arguments, "a trial");
    return true;
  }

  Tensor result(int output, const Region& box) {
    const Operand& operand = request_.outputs[output];
    Tensor values(shape_of(box), operand.dtype);
    const Memory pinned = gpus_.allocate_host(values.bytes());
    Region starts = box;
    int64_t bytes = size_of(operand.dtype);
    for (size_t axis = box.size(); axis-- > 0;) {
      bytes *= box[axis].size();
      starts[axis].end = starts[axis].begin + 1;
      if (box[axis] != operand.region[axis]) break;
    }
    std::byte* target = pinned.get();
    for_each_index(starts, [&](const Shape& at) {
      stream_->copy(target, kHost, memory_.get() + outputs_[output] + byte_offset(operand, at), local_, bytes);
      target += bytes;
    });
    stream_->synchronize();
    std::memcpy(values.data(), pinned.get(), values.bytes());
    return values;
  }

 private:
  static int64_t byte_offset(const Operand& operand, const Shape& at) {
    int64_t offset = 0;
    for (size_t axis = 0; axis < at.size(); ++axis)
      offset = offset * operand.region[axis].size() + at[axis] - operand.region[axis].begin;
    return offset * size_of(operand.dtype);
  }

  void fill(const Operand& operand, std::byte* data, uint64_t key) {
    if (operand.size() == 0) return;
    Region box = operand.region;
    repeat(operand, box, 0, data, key);
    stream_->synchronize();
    pinned_used_ = 0;
  }

  // A small box comes from the host. A large one gets a period of its first axis, and doubles that.
  void repeat(const Operand& operand, Region& box, size_t axis, std::byte* data, uint64_t key) {
    const int64_t bytes = element_count(box) * size_of(operand.dtype);
    if (bytes <= kSmallBytes) return upload(values_in(box, operand.dtype, key), data);
    const Range range = box[axis];
    const int64_t slice = bytes / range.size();
    for (int64_t i = 0; i < std::min(kPeriod, range.size()); ++i) {
      box[axis] = {range.begin + i, range.begin + i + 1};
      repeat(operand, box, axis + 1, data + i * slice, key);
    }
    box[axis] = range;
    for (int64_t done = kPeriod * slice; done < bytes; done *= 2)
      stream_->copy(data + done, local_, data, local_, std::min(done, bytes - done));
  }

  void upload(const Tensor& values, std::byte* data) {
    if (pinned_used_ + values.bytes() > kPinnedBytes) {
      stream_->synchronize();
      pinned_used_ = 0;
    }
    std::byte* staged = pinned_.get() + std::exchange(pinned_used_, pinned_used_ + values.bytes());
    std::memcpy(staged, values.data(), values.bytes());
    stream_->copy(data, local_, staged, kHost, values.bytes());
  }

  static constexpr int64_t kSmallBytes = 4096;
  static constexpr int64_t kPinnedBytes = 64 * kSmallBytes;

  const GpuKernel& kernel_;
  const KernelRequest& request_;
  Backend& gpus_;
  int device_;
  int local_ = 0;  // Its number within this process.
  Memory pinned_ = gpus_.allocate_host(kPinnedBytes);
  int64_t pinned_used_ = 0;
  Memory memory_;
  Shape outputs_;
  std::unique_ptr<Stream> stream_;
};

// What the CPU makes of small parts of the same work.
class Definition {
 public:
  Definition(const KernelRequest& request, Backend& cpu, uint64_t seed)
      : op_(widened(request.op)), cpu_(cpu), seed_(seed) {
    for (const Operand& input : request.inputs) signature_.inputs.push_back({input.whole, widened(input.dtype)});
    for (const Operand& output : request.outputs) signature_.outputs.push_back({output.whole, widened(output.dtype)});
    domain_ = op_->domain(signature_);
    // A box's copy leaves the rest of its output as it was.
    if (dynamic_cast<const CopyBox*>(op_.get()) == nullptr) part_ = part_of(request, signature_, domain_);
  }

  // Parts whose results are the output's first, middle and last elements. None if the kernel's own part is not known.
  std::vector<Region> samples_of(int output) const {
    std::vector<Region> samples;
    const AxisLinks& links = domain_.outputs[output];
    for (int64_t halves = 0; part_ && halves <= 2; ++halves) {
      Region sample = *part_;
      for (int axis : links) {
        if (axis == kNoAxis) continue;
        const Range range = (*part_)[axis];
        const int64_t side = std::min(range.size(), axis == links.back() ? kSampleChannels : kSampleSide);
        const int64_t begin = range.begin + (range.size() - side) * halves / 2;
        sample[axis] = {begin, begin + side};
      }
      if (samples.empty() || samples.back() != sample) samples.push_back(sample);
    }
    return samples;
  }

  Region written(int output, const Region& part) const { return writes(signature_, domain_, output, part); }

  int64_t terms(int output, const Region& part) const {
    int64_t count = 1;
    for (int axis = 0; axis < std::ssize(part); ++axis) count *= is_reduced(output, axis) ? part[axis].size() : 1;
    return count;
  }

  // None if that would take too long.
  std::optional<std::vector<double>> result(int output, const Region& part) {
    std::vector<std::pair<Region, int64_t>> blocks{{part, 1}};
    for (int axis = 0; axis < std::ssize(part); ++axis) {
      if (!is_reduced(output, axis)) continue;
      std::vector<std::pair<Region, int64_t>> finer;
      for (const auto& [range, count] : unlike_blocks(part, axis)) {
        for (const auto& [block, others] : blocks) finer.emplace_back(block, count * others).first[axis] = range;
        if (finer.size() > kMostBlocks) return std::nullopt;
      }
      blocks = std::move(finer);
    }
    const Combiner combiner = op_->combiner();
    std::vector<double> total(element_count(written(output, part)), identity_of(combiner));
    for (const auto& [block, count] : blocks) {
      const std::vector<Tensor>& results = results_of(block);
      if (results.empty()) return std::nullopt;
      for (int64_t i = 0; i < std::ssize(total); ++i) {
        const double value = results[output].at(i);
        const double extreme = combiner == Combiner::max ? std::max(value, total[i]) : std::min(value, total[i]);
        total[i] = combiner == Combiner::sum ? total[i] + static_cast<double>(count) * value : extreme;
      }
    }
    return total;
  }

 private:
  bool is_reduced(int output, int axis) const { return std::ranges::count(domain_.outputs[output], axis) == 0; }

  // Along one axis: a block of each kind, and how many there are of it.
  std::vector<std::pair<Range, int64_t>> unlike_blocks(Region part, int axis) const {
    const Range range = part[axis];
    std::map<Shape, std::pair<Range, int64_t>> kinds;
    for (int64_t begin = range.begin; begin < range.end; begin += kBlock) {
      part[axis] = {begin, std::min(begin + kBlock, range.end)};
      std::vector<Region> reads;
      for (int i = 0; i < std::ssize(signature_.inputs); ++i) reads.push_back(op_->reads(signature_, domain_, i, part));
      Shape kind = op_->local_form(part, reads);
      kind.push_back(op_->depends_on_position() ? begin : part[axis].size());
      for (const Region& read : reads) {
        for (const Range& along : read) kind.insert(kind.end(), {along.begin % kPeriod, along.size()});
      }
      ++kinds.try_emplace(kind, part[axis], 0).first->second.second;
    }
    std::vector<std::pair<Range, int64_t>> blocks;
    for (const auto& [kind, block] : kinds) blocks.push_back(block);
    return blocks;
  }

  // Empty if the part reads too much.
  const std::vector<Tensor>& results_of(const Region& part) {
    const auto [entry, is_new] = known_.try_emplace(to_string(part));
    std::vector<Tensor>& results = entry->second;
    if (!is_new) return results;
    const KernelRequest request = request_part(op_, signature_, domain_, part);
    for (const Operand& input : request.inputs) elements_ += input.size();
    if (elements_ > kMostHostElements) return results;

    const std::shared_ptr<const Kernel> kernel = cpu_.make_kernel(0, request);
    std::vector<Memory> held;
    const auto memory = [&](int64_t bytes) { return held.emplace_back(cpu_.allocate(0, bytes)).get(); };
    KernelArguments arguments{.workspace = memory(kernel->workspace_bytes()), .kept = memory(kernel->kept_bytes())};
    for (size_t i = 0; i < request.inputs.size(); ++i) {
      const Tensor values = values_in(request.inputs[i].region, request.inputs[i].dtype, subkey(seed_, i));
      arguments.inputs.push_back(std::copy_n(values.data(), values.bytes(), memory(values.bytes())) - values.bytes());
    }
    for (const Operand& output : request.outputs) arguments.outputs.push_back(memory(output.bytes()));
    kernel->launch(*stream_, arguments, "a trial");
    stream_->synchronize();
    for (size_t i = 0; i < request.outputs.size(); ++i) {
      Tensor& result = results.emplace_back(request.outputs[i].shape(), request.outputs[i].dtype);
      std::copy_n(static_cast<const std::byte*>(arguments.outputs[i]), result.bytes(), result.data());
    }
    return results;
  }

  OpPtr op_;
  Backend& cpu_;
  uint64_t seed_;
  std::unique_ptr<Stream> stream_ = cpu_.make_stream(0);
  Signature signature_;
  Domain domain_;
  std::optional<Region> part_;
  std::map<std::string, std::vector<Tensor>> known_;
  int64_t elements_ = 0;
};

// Inputs at random may be outside a formula's domain, or overflow a narrow type; such results say nothing.
bool agrees(const Tensor& got, const std::vector<double>& expected) {
  constexpr double kTolerance = 0.05;
  const double largest = got.dtype() == DType::f16 ? 6e4 : 1e30;
  double sizes = 0;
  int64_t count = 0;
  for (double value : expected) {
    if (!(std::abs(value) < largest)) continue;
    sizes += std::abs(value);
    ++count;
  }
  int64_t misses = 0;
  for (int64_t i = 0; i < got.size(); ++i) {
    if (!(std::abs(expected[i]) < largest)) continue;
    const double allowed = kTolerance * (std::abs(expected[i]) + sizes / static_cast<double>(count)) + 1e-6;
    if (!(std::abs(got.at(i) - expected[i]) <= allowed)) ++misses;
  }
  return misses <= count / 16;
}

}  // namespace

Verdict try_kernel(const GpuKernel& kernel, Backend& gpus, int device, Backend& reference, uint64_t seed) {
  const KernelRequest& request = kernel.request();
  Definition definition(request, reference, seed);
  std::optional<RealRun> run;
  Verdict verdict = Verdict::untried;
  for (int output = 0; output < std::ssize(request.outputs); ++output) {
    for (const Region& sample : definition.samples_of(output)) {
      // Repeated terms make a library's rounding drift. Its engines have trials of their own.
      const bool drifts = kernel.calls_library() && request.outputs[output].dtype != DType::f64 &&
                          definition.terms(output, sample) > kLongestLibrarySum;
      const std::optional<std::vector<double>> expected = drifts ? std::nullopt : definition.result(output, sample);
      if (!expected || expected->empty()) continue;
      if (!run && !run.emplace(kernel, gpus, device).launch(seed)) return Verdict::untried;
      if (!agrees(run->result(output, definition.written(output, sample)), *expected)) return Verdict::wrong;
      verdict = Verdict::sound;
    }
  }
  return verdict;
}

}  // namespace ortrain
