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

// Appends all that a kernel sees of its operands, but for where they lie.
Shape with_operands(Shape form, const KernelRequest& request) {
  form.reserve(form.size() + 16 * (request.inputs.size() + request.outputs.size()));
  for (const auto* operands : {&request.inputs, &request.outputs}) {
    for (const Operand& operand : *operands) {
      form.insert(form.end(), {static_cast<int64_t>(operand.dtype), std::ssize(operand.region)});
      form.insert(form.end(), operand.whole.begin(), operand.whole.end());
      for (const Range range : operand.region) form.insert(form.end(), {range.size(), range.begin % kTileRows});
    }
  }
  form.insert(form.end(), request.unchanging.begin(), request.unchanging.end());
  for (const auto& [input, rows] : request.bands)
    form.insert(form.end(), {input, rows.begin - request.inputs[input].region[1].begin, rows.size()});
  return form;
}

Operand scratch(int64_t bytes) { return {.region = {{0, ceil_div(bytes, size_of(DType::f32))}}}; }

OpPtr formula_on(const Operand& operand, Expression expression) {
  return std::make_shared<const Elementwise>(std::move(expression), operand.whole, std::vector{operand.dtype});
}

}  // namespace

std::optional<Fragment> Fragment::view(const Region& box) const {
  if (!contains(region(), box) || !is_contiguous(box, region())) return std::nullopt;
  const int64_t element = size_of(operand.dtype);
  return Fragment{{operand.dtype, operand.whole, box},
                  {span.buffer, span.offset + offset_of(box, region()) * element, element_count(box) * element}};
}

std::optional<Fragment> Fragment::operand_view(const Region& box) const {
  std::optional<Fragment> part = view(box);
  if (part && part->span.offset % kOperandAlignment != 0) part.reset();
  return part;
}

double identity_of(Combiner combiner) { return std::array{0.0, -HUGE_VAL, HUGE_VAL}[static_cast<int>(combiner)]; }

ProgramBuilder::ProgramBuilder(Backend& backend, int64_t workspace_limit)
    : ProgramBuilder(backend, workspace_limit, backend.devices(), 0) {}

ProgramBuilder::ProgramBuilder(Backend& backend, int64_t workspace_limit, std::vector<DeviceInfo> devices,
                               int first_device)
    : backend_(backend),
      workspace_limit_(workspace_limit),
      first_device_(first_device),
      program_{.devices = std::move(devices)} {}

ProgramBuilder ProgramBuilder::for_body(int device, int64_t workspace_limit) const {
  return {backend_, workspace_limit, {program_.devices[device]}, device};
}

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

Fragment ProgramBuilder::allocate_given(const Operand& operand, int device) {
  Fragment fragment = allocate_persistent(operand, device, BufferRole::activations);
  program_.variables.push_back({.buffers = {fragment.span.buffer}});
  return fragment;
}

KernelRequest ProgramBuilder::request_for(const OpPtr& op, const std::vector<Fragment>& inputs,
                                          const std::vector<Fragment>& outputs) const {
  KernelRequest request{.op = op, .unchanging = std::vector<bool>(inputs.size()), .workspace_limit = workspace_limit_};
  request.inputs.reserve(inputs.size());
  for (const Fragment& input : inputs) request.inputs.push_back(input.operand);
  for (const Fragment& output : outputs) request.outputs.push_back(output.operand);
  return request;
}

std::shared_ptr<const Kernel> ProgramBuilder::kernel_for(int device, const KernelRequest& request,
                                                         const std::optional<Shape>& form) {
  if (!form) return backend_.make_kernel(first_device_ + device, request);
  // A real GPU's kernels are its own, since cuDNN's plans are.
  const DeviceInfo& info = program_.devices[device];
  std::shared_ptr<const Kernel>& kernel =
      kernels_[{request.op, text("{} {} {}", info.model, info.uuid, info.rank), with_operands(*form, request)}];
  if (!kernel) kernel = backend_.make_kernel(first_device_ + device, request);
  return kernel;
}

void ProgramBuilder::emit(int device, Lane lane, decltype(Instruction::action) action) {
  program_.instructions.push_back({device, lane, layer, std::move(action)});
}

void ProgramBuilder::launch(int device, const OpPtr& op, const std::vector<Fragment>& inputs,
                            const std::vector<Fragment>& outputs, double flops, std::vector<bool> unchanging,
                            const BandsByInput& bands, const std::optional<Shape>& local_form) {
  KernelRequest request = request_for(op, inputs, outputs);
  if (!unchanging.empty()) request.unchanging = std::move(unchanging);
  Launch launch{.op = op, .flops = flops};
  launch.inputs.reserve(inputs.size());
  for (const Fragment& input : inputs) {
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
    launch.outputs.push_back(output.span);
    launch.bytes_moved += output.span.bytes;
  }
  launch.may_overwrite = overwritable_inputs(request);
  try {
    launch.kernel = kernel_for(device, request, local_form);
  } catch (const Error& error) {
    fail("'{}' ({}) on {}: {}", layer, op->name(), program_.devices[device].name, error.what());
  }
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

void ProgramBuilder::convert(const Fragment& target, const Fragment& source) {
  Expression expression;
  expression.results = {Scalar::input(expression, 0).term()};
  launch(device_of(target), formula_on(target.operand, std::move(expression)), {source}, {target});
}

void ProgramBuilder::loop(int device, std::vector<std::pair<Span, Access>> spans, Tiles tiles) {
  // One half of the staging is for loads, and the other for stores.
  const int64_t staging = this->device(device).shares_host_memory ? 0 : 2 * tiles.staging_bytes();
  Loop loop{std::move(spans), allocate(scratch(tiles.workspace_bytes()), device, BufferRole::workspace).span,
            allocate(scratch(staging), device, BufferRole::communication, Tier::host).span};
  loop.tiles = std::make_shared<const Tiles>(std::move(tiles));
  emit(device, Lane::compute, std::move(loop));
}

// As a loop of one tile with no kernels.
void ProgramBuilder::move_box(const Fragment& box, const Fragment& spilled, bool spills) {
  const int near = spills ? 0 : 1;
  Tiles tiles{.bodies = std::vector<Body>(1), .operands = std::vector<LoopOperand>(2)};
  tiles.operands[near] = {box.operand};
  tiles.operands[1 - near] = {spilled.operand, tier_of(spilled), spilled.blocks};
  ProgramBuilder inner = for_body(device_of(box), 0);
  const Span alias = inner.allocate_given(box.operand, 0).span;
  Body& body = tiles.bodies[0] = {std::move(inner.program()), {{alias.buffer, near, {box.region()}}}};
  (spills ? body.stores : body.loads).push_back({1 - near, "", box.operand.dtype, {box.region()}, alias});
  lay_out(body);
  loop(device_of(box), {{(spills ? box : spilled).span, Access::read}, {(spills ? spilled : box).span, Access::write}},
       std::move(tiles));
}

void ProgramBuilder::copy_box(const Region& box, const Fragment& target, const Fragment& source) {
  const std::optional<Fragment> to = target.view(box);
  const std::optional<Fragment> from = source.view(box);
  to&& from ? copy(*to, *from) : launch_copy(box, {target}, {source}, Lane::compute);
}

void ProgramBuilder::launch_copy(const Region& box, const std::vector<Fragment>& targets,
                                 const std::vector<Fragment>& sources, Lane lane) {
  launch(device_of(targets[0]), std::make_shared<const CopyBox>(box), sources, targets);
  int64_t elements = 0;
  for (const Fragment& target : targets) {
    const Region wanted = intersect(box, target.region());
    for (const Fragment& source : sources) elements += element_count(intersect(wanted, source.region()));
  }
  program_.instructions.back().lane = lane;
  std::get<Launch>(program_.instructions.back().action).bytes_moved = 2 * elements * size_of(sources[0].operand.dtype);
}

std::optional<Fragment> ProgramBuilder::staging_for(const Fragment& fragment) {
  if (tier_of(fragment) != Tier::device || device(device_of(fragment)).shares_host_memory) return std::nullopt;
  return allocate(fragment.operand, device_of(fragment), BufferRole::communication, Tier::host);
}

void ProgramBuilder::copy(const Fragment& target, const Fragment& source) {
  const int to = device_of(target);
  const int from = device_of(source);
  if (!share_a_process(device(to), device(from))) {
    messages_[from].sends.push_back({to, source.span});
    messages_[to].receives.push_back({from, target.span});
    return;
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
  // The first device's team has no twins, so an all-reduce that reaches beyond it is one of all teams.
  for (const auto& [twin, lowered] : program_.twins) {
    if (collective.devices[0] == 0 && std::ranges::binary_search(collective.devices, lowered))
      collective.twins.push_back(twin);
  }
  if (!backend_.can_all_reduce(collective.members())) {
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
