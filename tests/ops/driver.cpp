#include "tests/ops/driver.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "runtime/random.h"
#include "tests/ops/reference.h"
#include "tests/support/support.h"

namespace ortrain::testing {
namespace {

constexpr int64_t kGuardBytes = 4 * kBufferAlignment;
constexpr std::byte kPoison{0xff};  // NaN in every floating-point type.

// Device memory with a mirror on the host.
class GuardedBuffer {
 public:
  GuardedBuffer(Backend& backend, int64_t bytes, int64_t alignment)
      : start_(kGuardBytes + alignment),
        bytes_(bytes),
        total_(start_ + bytes + kGuardBytes),
        host_(backend.allocate_host(total_)),
        device_(backend.allocate(0, total_)) {}

  void* address() const { return device_.get() + start_; }

  // Poison, but for the contents if there are any.
  void upload(Stream& stream, const Tensor* contents = nullptr) const {
    std::fill_n(host_.get(), total_, kPoison);
    if (contents != nullptr) std::copy_n(contents->data(), bytes_, host_.get() + start_);
    stream.copy(device_.get(), 0, host_.get(), kHost, total_);
  }

  const std::byte* download(Stream& stream) const {
    stream.copy(host_.get(), kHost, device_.get(), 0, total_);
    stream.synchronize();
    const std::byte* contents = host_.get() + start_;
    EXPECT_EQ(std::count(contents - start_, contents, kPoison), start_) << "written before a buffer";
    EXPECT_EQ(std::count(contents + bytes_, contents + bytes_ + kGuardBytes, kPoison), kGuardBytes)
        << "written past a buffer";
    return contents;
  }

 private:
  int64_t start_;
  int64_t bytes_;
  int64_t total_;
  Memory host_;
  Memory device_;
};

// What each of the kernel's input addresses holds: the inputs, of which those with bands are empty, and then the bands.
std::vector<Operand> addressed_inputs(const KernelRequest& request) {
  std::vector<Operand> operands = request.inputs;
  for (const auto& [input, rows] : request.bands) {
    operands[input].region[1] = {};
    operands.push_back(operands[input]);
    operands.back().region[1] = rows;
  }
  return operands;
}

class Launcher {
 public:
  Launcher(Backend& backend, const KernelRequest& request, bool in_place)
      : request_(request),
        kernel_(backend.make_kernel(0, request)),
        workspace_(backend, kernel_->workspace_bytes(), kBufferAlignment),
        kept_(backend, kernel_->kept_bytes(), kBufferAlignment),
        overwritten_(request.inputs.size() + request.bands.size()),
        stream_(backend.make_stream(0)) {
    for (const Operand& operand : addressed_inputs(request))
      inputs_.emplace_back(backend, operand.bytes(), kOperandAlignment);
    for (int index = 0; index < std::ssize(request.outputs); ++index) {
      const int shared = in_place ? claim_input(index) : -1;
      outputs_.push_back(shared >= 0 ? inputs_[shared]
                                     : GuardedBuffer(backend, request.outputs[index].bytes(), kOperandAlignment));
    }
  }

  std::vector<Tensor> launch(const std::vector<Tensor>& inputs, const std::vector<Tensor>& initial, bool fresh) {
    KernelArguments arguments{.workspace = workspace_.address(), .kept = kept_.address(), .fresh = fresh};
    workspace_.upload(*stream_);
    if (fresh) kept_.upload(*stream_);
    for (size_t index = 0; index < outputs_.size(); ++index) {
      outputs_[index].upload(*stream_, initial.empty() ? nullptr : &initial[index]);
      arguments.outputs.push_back(outputs_[index].address());
    }
    stream_->synchronize();
    for (size_t index = 0; index < inputs_.size(); ++index) {
      inputs_[index].upload(*stream_, &inputs[index]);
      arguments.inputs.push_back(inputs_[index].address());
    }
    kernel_->launch(*stream_, arguments, "test");

    workspace_.download(*stream_);
    kept_.download(*stream_);
    for (size_t index = 0; index < inputs_.size(); ++index) {
      const Tensor& given = inputs[index];
      const std::byte* now = inputs_[index].download(*stream_);
      EXPECT_TRUE(overwritten_[index] || std::equal(now, now + given.bytes(), given.data())) << "an input changed";
    }
    std::vector<Tensor> results;
    for (size_t index = 0; index < outputs_.size(); ++index) {
      Tensor& result = results.emplace_back(request_.outputs[index].shape(), request_.outputs[index].dtype);
      std::copy_n(outputs_[index].download(*stream_), result.bytes(), result.data());
    }
    return results;
  }

 private:
  int claim_input(int output) {
    const Operand& result = request_.outputs[output];
    for (int input = 0; input < std::ssize(request_.inputs); ++input) {
      const Operand& operand = request_.inputs[input];
      if (overwritten_[input] || !request_.op->may_overwrite(output, input)) continue;
      if (operand.dtype != result.dtype || operand.region != result.region) continue;
      overwritten_[input] = true;
      return input;
    }
    return -1;
  }

  KernelRequest request_;
  std::shared_ptr<const Kernel> kernel_;
  GuardedBuffer workspace_;
  GuardedBuffer kept_;
  std::vector<GuardedBuffer> inputs_;
  std::vector<GuardedBuffer> outputs_;
  std::vector<bool> overwritten_;
  std::unique_ptr<Stream> stream_;
};

void expect_close(std::vector<Tensor> got, std::vector<Tensor> expected, double tolerance) {
  ASSERT_EQ(got.size(), expected.size());
  for (size_t index = 0; index < got.size(); ++index) {
    // Infinities and NaNs that are meant to be there would hide everything else.
    for (int64_t i = 0; i < std::min(got[index].size(), expected[index].size()); ++i) {
      const double a = got[index].at(i);
      const double b = expected[index].at(i);
      if (!(std::isinf(b) && a == b) && !(std::isnan(b) && std::isnan(a))) continue;
      got[index].set(i, 0);
      expected[index].set(i, 0);
    }
    EXPECT_LE(relative_error(got[index], expected[index]), tolerance) << "output " << index;
  }
}

// Halves random parts at random places. Every other cut takes off a sliver, where the edge cases are.
std::vector<Region> random_parts(const Shape& extents, uint64_t seed) {
  std::vector<Region> parts{whole(extents)};
  for (int cut = 0; cut < 6 && !extents.empty(); ++cut) {
    const auto draw = [&](int64_t count) { return static_cast<int64_t>((seed = mix(seed)) % count); };
    Region& part = parts[draw(std::ssize(parts))];
    const int64_t axis = draw(std::ssize(extents));
    if (part[axis].size() < 2) continue;
    const int64_t sliver = draw(2) == 0 ? 1 : part[axis].size() - 1;
    Region rest = part;
    rest[axis].begin = part[axis].end = part[axis].begin + (cut % 2 == 0 ? sliver : 1 + draw(part[axis].size() - 1));
    parts.push_back(rest);
  }
  return parts;
}

// Tracks which elements of an output have had a result, so that partial ones can be combined.
class Assembly {
 public:
  explicit Assembly(const TensorType& type) : total_(type.shape, type.dtype), written_(total_.size()) {}

  void add(const Tensor& part, const Region& region, bool partial, Combiner combiner) {
    const Shape strides = packed_strides(total_.shape());
    for (int64_t i = 0; i < part.size(); ++i) {
      int64_t at = 0;
      for (int64_t axis = std::ssize(region) - 1, rest = i; axis >= 0; rest /= region[axis--].size()) {
        at += (region[axis].begin + rest % region[axis].size()) * strides[axis];
      }
      total_.set(at, partial && written_[at] ? combined(combiner, total_.at(at), part.at(i)) : part.at(i));
      written_[at] = true;
    }
  }
  const Tensor& total() const { return total_; }

 private:
  Tensor total_;
  std::vector<bool> written_;
};

// Cuts each input that may have bands at two random rows. The last band is longer than the kernel needs, if it can be.
void cut_into_bands(const Backend& backend, KernelRequest& request, uint64_t seed) {
  for (int input = 0; input < std::ssize(request.inputs); ++input) {
    const Operand& operand = request.inputs[input];
    if (operand.size() == 0 || !backend.reads_bands(*request.op, input)) continue;
    Range rest = operand.region[1];
    for (int cut = 0; cut < 2 && rest.size() > 1; ++cut) {
      const int64_t end = rest.begin + 1 + static_cast<int64_t>((seed = mix(seed)) % (rest.size() - 1));
      request.bands.push_back({input, {std::exchange(rest.begin, end), end}});
    }
    request.bands.push_back({input, {rest.begin, operand.whole[1]}});
  }
}

std::vector<Tensor> run_in_parts(Backend& backend, const OpCase& example, uint64_t seed, bool in_bands) {
  const Signature signature = example.signature();
  const Domain domain = example.op->domain(signature);
  std::vector<Assembly> assemblies(signature.outputs.begin(), signature.outputs.end());
  for (const Region& part : random_parts(domain.extents, seed)) {
    SCOPED_TRACE(to_string(part));
    KernelRequest request = request_part(example.op, signature, domain, part);
    if (in_bands) cut_into_bands(backend, request, seed);
    const std::vector<Tensor> results = run_kernel(backend, request, example.inputs);
    for (int i = 0; i < std::ssize(results); ++i) {
      assemblies[i].add(results[i], request.outputs[i].region, is_partial(domain, i, part), example.op->combiner());
    }
  }
  std::vector<Tensor> totals;
  for (const Assembly& assembly : assemblies) totals.push_back(assembly.total());
  return totals;
}

}  // namespace

std::vector<Tensor> run_kernel(Backend& backend, const KernelRequest& request, const std::vector<Tensor>& inputs,
                               const RunOptions& options) {
  std::vector<Tensor> held;
  for (const Operand& operand : addressed_inputs(request)) {
    const size_t index = held.size();
    const Tensor& given = inputs[index < inputs.size() ? index : request.bands[index - inputs.size()].input];
    held.push_back(given.shape() == operand.shape() ? given : given.cropped(operand.region));
  }
  Launcher launcher(backend, request, options.in_place);
  std::vector<Tensor> results = launcher.launch(held, options.initial_outputs, true);
  EXPECT_TRUE(results == launcher.launch(held, options.initial_outputs, false)) << "a second launch differs";
  return results;
}

KernelRequest request_whole(const OpCase& example) {
  const Signature signature = example.signature();
  const Domain domain = example.op->domain(signature);
  return request_part(example.op, signature, domain, whole(domain.extents));
}

void expect_matches_reference(Backend& backend, const OpCase& example, double tolerance) {
  SCOPED_TRACE(example.name);
  const std::vector<Tensor> expected = evaluate_reference(*example.op, example.inputs);
  const auto attempt = [&](const char* how, const KernelRequest& request, bool in_place) {
    SCOPED_TRACE(how + (", by " + backend.make_kernel(0, request)->name()));
    expect_close(run_kernel(backend, request, example.inputs, {in_place}), expected, tolerance);
  };
  KernelRequest request = request_whole(example);
  attempt("plainly", request, false);
  request.unchanging.assign(request.inputs.size(), true);
  attempt("in place, with unchanging inputs", request, true);
  request.unchanging.assign(request.inputs.size(), false);
  request.workspace_limit = 0;
  attempt("with the least workspace", request, false);
}

void expect_parts_match_whole(Backend& backend, const OpCase& example, double tolerance) {
  SCOPED_TRACE(example.name);
  const std::vector<Tensor> expected = run_kernel(backend, request_whole(example), example.inputs);
  for (uint64_t seed = 0; seed < 2; ++seed) {
    expect_close(run_in_parts(backend, example, subkey(seed, example.name.size()), seed == 1), expected, tolerance);
  }
}

}  // namespace ortrain::testing
