#include "compiler/lower/builder.h"

#include <algorithm>
#include <cmath>

#include "ops/elementwise.h"
#include "ops/movement.h"
#include "runtime/error.h"

namespace ortrain {
namespace {

// For each output, the inputs that the op lets it overwrite and that are laid out alike.
std::vector<uint64_t> overwritable_inputs(const KernelRequest& request) {
  std::vector<uint64_t> masks(request.outputs.size());
  for (int output = 0; output < std::ssize(request.outputs); ++output) {
    const Operand& written = request.outputs[output];
    for (int input = 0; input < std::min<int64_t>(std::ssize(request.inputs), 64); ++input) {
      const Operand& read = request.inputs[input];
      if (read.dtype == written.dtype && read.region == written.region && request.op->may_overwrite(output, input)) {
        masks[output] |= uint64_t{1} << input;
      }
    }
  }
  return masks;
}

OpPtr formula_on(const Operand& operand, Expression expression) {
  return std::make_shared<const Elementwise>(std::move(expression), operand.whole, std::vector{operand.dtype});
}

}  // namespace

std::optional<Fragment> Fragment::view(const Region& box) const {
  if (!contains(region(), box) || !is_contiguous(box, region())) return std::nullopt;
  const Operand part{operand.dtype, operand.whole, box};
  return Fragment{part, {span.buffer, span.offset + offset_of(box, region()) * size_of(part.dtype), part.bytes()}};
}

std::optional<Fragment> Fragment::operand_view(const Region& box) const {
  const std::optional<Fragment> part = view(box);
  return part && part->span.offset % kOperandAlignment == 0 ? part : std::nullopt;
}

double identity_of(Combiner combiner) { return std::array{0.0, -HUGE_VAL, HUGE_VAL}[static_cast<int>(combiner)]; }

ProgramBuilder::ProgramBuilder(Backend& backend, int64_t workspace_limit, KernelMaker make_kernel)
    : backend_(backend),
      workspace_limit_(workspace_limit),
      make_kernel_(std::move(make_kernel)),
      program_{.devices = backend.devices()} {}

Fragment ProgramBuilder::allocate(const Operand& operand, int device, BufferRole role, Tier tier) {
  if (operand.bytes() == 0) return {operand, {}};
  program_.buffers.push_back({device, tier, operand.bytes(), role, layer});
  return {operand, {static_cast<int>(program_.buffers.size()) - 1, 0, operand.bytes()}};
}

Fragment ProgramBuilder::allocate_persistent(const Operand& operand, int device, BufferRole role) {
  Fragment fragment = allocate(operand, device, role);
  if (fragment.span.bytes > 0) program_.buffers.back().persistent = true;
  return fragment;
}

void ProgramBuilder::emit(int device, Lane lane, decltype(Instruction::action) action) {
  program_.instructions.push_back({device, lane, layer, std::move(action)});
}

void ProgramBuilder::launch(int device, const OpPtr& op, const std::vector<Fragment>& inputs,
                            const std::vector<Fragment>& outputs, double flops, std::vector<bool> unchanging,
                            const BandsByInput& bands) {
  unchanging.resize(inputs.size());
  KernelRequest request{.op = op, .unchanging = std::move(unchanging), .workspace_limit = workspace_limit_};
  Launch launch{.op = op, .flops = flops};
  for (const Fragment& input : inputs) {
    request.inputs.push_back(input.operand);
    launch.inputs.push_back(input.span);
    launch.bytes_moved += input.operand.bytes();
  }
  for (const auto& [input, fragments] : bands) {
    for (const Fragment& band : fragments) {
      request.bands.push_back({input, band.region()[1]});
      launch.inputs.push_back(band.span);
    }
  }
  for (const Fragment& output : outputs) {
    request.outputs.push_back(output.operand);
    launch.outputs.push_back(output.span);
    launch.bytes_moved += output.span.bytes;
  }
  launch.may_overwrite = overwritable_inputs(request);
  try {
    launch.kernel = make_kernel_ ? make_kernel_(device, request) : backend_.make_kernel(device, request);
  } catch (const Error& error) {
    fail("'{}' ({}) on {}: {}", layer, op->name(), program_.devices[device].name, error.what());
  }
  const auto scratch = [](int64_t bytes) { return Operand{.region = {{0, ceil_div(bytes, size_of(DType::f32))}}}; };
  launch.workspace = allocate(scratch(launch.kernel->workspace_bytes()), device, BufferRole::workspace).span;
  launch.kept = allocate_persistent(scratch(launch.kernel->kept_bytes()), device, BufferRole::workspace).span;
  emit(device, Lane::compute, std::move(launch));
}

void ProgramBuilder::combine(Combiner combiner, const Fragment& total, const Fragment& part) {
  constexpr std::array kOpcodes{Opcode::add, Opcode::maximum, Opcode::minimum};
  Expression expression;
  const Scalar first = Scalar::input(expression, 0);
  expression.results = {first.apply(kOpcodes[static_cast<int>(combiner)], Scalar::input(expression, 1)).term()};
  launch(device_of(total), formula_on(total.operand, std::move(expression)), {total, part}, {total});
}

void ProgramBuilder::fill_with_identity(Combiner combiner, const Fragment& target) {
  const double identity = identity_of(combiner);
  launch(device_of(target), formula_on(target.operand, {{{Opcode::constant, {}, identity}}, {0}}), {}, {target});
}

void ProgramBuilder::copy_box(const Region& box, const Fragment& target, const Fragment& source) {
  const std::optional<Fragment> to = target.view(box);
  const std::optional<Fragment> from = source.view(box);
  if (to && from) return copy(*to, *from);
  launch(device_of(target), std::make_shared<const CopyBox>(box), {source}, {target});
  std::get<Launch>(program_.instructions.back().action).bytes_moved =
      2 * element_count(box) * size_of(source.operand.dtype);
}

std::optional<Fragment> ProgramBuilder::staging_for(const Fragment& fragment) {
  if (tier_of(fragment) != Tier::device || device(device_of(fragment)).shares_host_memory) return std::nullopt;
  return allocate(fragment.operand, device_of(fragment), BufferRole::communication, Tier::host);
}

void ProgramBuilder::copy(const Fragment& target, const Fragment& source) {
  const int to = device_of(target);
  const int from = device_of(source);
  if (device(to).rank != device(from).rank) {
    messages_[from].sends.push_back({to, source.span});
    messages_[to].receives.push_back({from, target.span});
    return;
  }
  if (tier_of(source) == Tier::disk || tier_of(target) == Tier::disk) {
    if (const auto staging = staging_for(tier_of(source) == Tier::disk ? target : source)) {
      copy(*staging, source);
      copy(target, *staging);
      return;
    }
  }
  Lane lane = to == from ? Lane::compute : Lane::copy;
  if (tier_of(target) != tier_of(source)) lane = tier_of(target) < tier_of(source) ? Lane::load : Lane::store;
  emit(to, lane, Copy{target.span, source.span});
}

void ProgramBuilder::flush_messages() {
  std::vector<int> devices;
  for (const auto& [device, exchange] : messages_) devices.push_back(device);
  for (auto& [device, exchange] : messages_) {
    exchange.devices = devices;
    emit(device, Lane::collective, std::move(exchange));
  }
  messages_.clear();
}

// Kernels would otherwise reuse a scalar's memory at once, and so wait for the host code that feeds or reads it.
void ProgramBuilder::set_aside_if_tiny(const Fragment& fragment) {
  constexpr int64_t kTinyBytes = 1024;
  Buffer& buffer = program_.buffers[fragment.span.buffer];
  if (buffer.bytes <= kTinyBytes && fragment.region() == whole(fragment.operand.whole)) buffer.persistent = true;
}

void ProgramBuilder::read_input(const std::string& name, const Fragment& target) {
  emit(device_of(target), Lane::load, ReadInput{name, target.region(), target.span});
  if (!device(device_of(target)).shares_host_memory) set_aside_if_tiny(target);
}

void ProgramBuilder::write_output(const std::string& name, const Fragment& source) {
  const std::optional<Fragment> staging = staging_for(source);
  if (staging) {
    copy(*staging, source);
    set_aside_if_tiny(source);
    set_aside_if_tiny(*staging);
  }
  emit(device_of(source), Lane::store, WriteOutput{name, source.region(), staging.value_or(source).span});
}

void ProgramBuilder::all_reduce(const std::vector<std::vector<Fragment>>& tensors,
                                const std::vector<Combiner>& combiners) {
  AllReduce collective;
  for (const Fragment& member : tensors[0]) collective.devices.push_back(device_of(member));
  if (!backend_.can_all_reduce(collective.devices)) {
    for (size_t t = 0; t < tensors.size(); ++t) all_reduce_by_copies(tensors[t], combiners[t]);
    return;
  }
  for (size_t t = 0; t < tensors.size(); ++t) {
    collective.tensors.push_back({tensors[t][0].operand.dtype, tensors[t][0].operand.size(), combiners[t]});
  }
  for (size_t member = 0; member < collective.devices.size(); ++member) {
    collective.spans.clear();
    for (const std::vector<Fragment>& tensor : tensors) collective.spans.push_back(tensor[member].span);
    emit(collective.devices[member], Lane::collective, collective);
  }
}

// The first member combines, so that all end with the same bits.
void ProgramBuilder::all_reduce_by_copies(const std::vector<Fragment>& members, Combiner combiner) {
  const Fragment& root = members[0];
  for (size_t i = 1; i < members.size(); ++i) {
    const Fragment part = allocate(root.operand, device_of(root), BufferRole::communication);
    copy(part, members[i]);
    flush_messages();
    combine(combiner, root, part);
  }
  for (size_t i = 1; i < members.size(); ++i) copy(members[i], root);
  flush_messages();
}

}  // namespace ortrain
