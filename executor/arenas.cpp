#include "executor/arenas.h"

#include <malloc.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "runtime/error.h"

namespace ortrain {
namespace {

constexpr int64_t kStagingBytes = 4 << 20;

std::vector<std::pair<int, int64_t>> places(const Program& program, const VariableSlot& slot) {
  std::vector<std::pair<int, int64_t>> result;
  for (const auto& [device, buffer] : program.holders_of(slot))
    result.emplace_back(device, program.buffers[buffer].offset);
  return result;
}

}  // namespace

Arenas::Arenas(Backend& backend, NamedTensors variables, std::filesystem::path spill_directory)
    : backend_(backend),
      spill_directory_(std::move(spill_directory)),
      devices_(backend.devices().size()),
      waiting_(std::move(variables)) {}

int Arenas::local_number(int device) const {
  const std::vector<DeviceInfo>& all = backend_.devices();
  return static_cast<int>(std::ranges::count(all.begin(), all.begin() + device, all[device].rank, &DeviceInfo::rank));
}

std::byte* Arenas::address(const Span& span) const {
  if (span.bytes == 0) return nullptr;
  const Buffer& buffer = program_->buffers[span.buffer];
  const DeviceMemory& device = devices_[buffer.device];
  return (buffer.tier == Tier::device ? device.own : device.host).memory.get() + buffer.offset + span.offset;
}

// Every process tracks every device's size, so that all evict their variables together.
bool Arenas::must_grow(const Program& program) const {
  for (int device = 0; device < std::ssize(devices_); ++device) {
    if (program.arena(device, Tier::device) > devices_[device].own.bytes) return true;
  }
  return false;
}

void Arenas::evict_variables(const Program& next) {
  std::map<std::string, const VariableSlot*> staying;
  const bool keeps_memory = !must_grow(next);
  for (const VariableSlot& slot : next.variables) {
    const auto found = resident_.find(slot.name);
    if (keeps_memory && found != resident_.end() && found->second->type == slot.type &&
        places(*program_, *found->second) == places(next, slot)) {
      staying[slot.name] = &slot;
    }
  }
  for (const auto& [name, slot] : resident_) {
    if (staying.contains(name)) continue;
    waiting_[name] = variable(name);
    for (const auto& [device, offset] : places(*program_, *slot))
      release_pages(device, {offset, offset + slot->type.bytes()});
  }
  resident_ = std::move(staying);
}

// The old memory goes before the new is taken, or the two together could pass the budget.
void Arenas::grow(const Program& program) {
  for (int index = 0; index < std::ssize(devices_); ++index) {
    DeviceMemory& device = devices_[index];
    if (const int64_t bytes = program.arena(index, Tier::device); bytes > device.own.bytes) {
      device.own = {};
      device.own = {is_own(index) ? backend_.allocate(index, bytes) : nullptr, bytes};
    }
    if (!is_own(index)) continue;
    if (const int64_t bytes = program.arena(index, Tier::host); bytes > device.host.bytes) {
      device.host = {};
      device.host = {backend_.allocate_host(bytes), bytes};
    }
    if (const int64_t bytes = program.arena(index, Tier::disk); bytes > (device.disk ? device.disk->bytes() : 0)) {
      device.disk = nullptr;
      device.disk = std::make_unique<SpillFile>(spill_directory_, bytes);
    }
  }
}

void Arenas::load(std::shared_ptr<const Program> program) {
  for (const VariableSlot& slot : program->variables) {
    const auto waiting = waiting_.find(slot.name);
    const auto resident = resident_.find(slot.name);
    const TensorType& held = waiting != waiting_.end()     ? waiting->second.type()
                             : resident != resident_.end() ? resident->second->type
                                                           : slot.type;
    if (held != slot.type) {
      fail("the variable '{}' is {} {}, but the model needs {} {}", slot.name, name_of(held.dtype),
           to_string(held.shape), name_of(slot.type.dtype), to_string(slot.type.shape));
    }
  }
  evict_variables(*program);
  program_ = std::move(program);
  grow(*program_);
  for (DeviceMemory& device : devices_) device.persistent_bytes = 0;
  for (const Buffer& buffer : program_->buffers) {
    if (!buffer.persistent || buffer.tier != Tier::device) continue;
    int64_t& end = devices_[buffer.device].persistent_bytes;
    end = std::max(end, buffer.offset + buffer.bytes);
  }
  const size_t were_waiting = waiting_.size();
  for (const VariableSlot& slot : program_->variables) {
    if (!resident_.try_emplace(slot.name, &slot).second) continue;
    auto entry = waiting_.extract(slot.name);
    set_variable(slot.name, entry ? std::move(entry.mapped()) : Tensor(slot.type.shape, slot.type.dtype));
  }
  for (const ConstantSlot& constant : program_->constants) {
    upload({constant.buffer, 0, constant.tensor->bytes()}, constant.tensor->data());
  }
  // The allocator would otherwise keep the pages that the variables have just left.
  if (waiting_.size() < were_waiting) malloc_trim(0);
}

void Arenas::release_pages(int device, Range bytes) {
  if (!is_own(device) || !backend_.devices()[device].shares_host_memory) return;
  std::byte* arena = devices_[device].own.memory.get();
  const int64_t page = sysconf(_SC_PAGESIZE);
  const auto start = reinterpret_cast<int64_t>(arena);
  const int64_t first = round_up(start + bytes.begin, page) - start;
  if (const int64_t pages = (bytes.end - first) / page; pages > 0) madvise(arena + first, pages * page, MADV_DONTNEED);
}

Stream& Arenas::staging_stream(int device) {
  if (!staging_) staging_ = backend_.allocate_host(kStagingBytes);
  if (!devices_[device].stream) devices_[device].stream = backend_.make_stream(device);
  return *devices_[device].stream;
}

void Arenas::upload(const Span& span, const void* bytes) {
  const int device = program_->buffers[span.buffer].device;
  if (!is_own(device)) return;
  if (backend_.devices()[device].shares_host_memory) {
    std::memcpy(address(span), bytes, span.bytes);
    return;
  }
  Stream& stream = staging_stream(device);
  for (int64_t done = 0; done < span.bytes; done += kStagingBytes) {
    const int64_t count = std::min(kStagingBytes, span.bytes - done);
    std::memcpy(staging_.get(), static_cast<const std::byte*>(bytes) + done, count);
    stream.copy(address(span) + done, local_number(device), staging_.get(), kHost, count);
    stream.synchronize();
  }
}

void Arenas::download(const Span& span, void* bytes) {
  const int device = program_->buffers[span.buffer].device;
  if (backend_.devices()[device].shares_host_memory) {
    std::memcpy(bytes, address(span), span.bytes);
    return;
  }
  Stream& stream = staging_stream(device);
  for (int64_t done = 0; done < span.bytes; done += kStagingBytes) {
    const int64_t count = std::min(kStagingBytes, span.bytes - done);
    stream.copy(staging_.get(), kHost, address(span) + done, local_number(device), count);
    stream.synchronize();
    std::memcpy(static_cast<std::byte*>(bytes) + done, staging_.get(), count);
  }
}

std::vector<std::string> Arenas::variable_names() const {
  std::vector<std::string> names;
  for (const auto& [name, tensor] : waiting_) names.push_back(name);
  for (const auto& [name, slot] : resident_) names.push_back(name);
  std::ranges::sort(names);
  return names;
}

Tensor Arenas::variable(const std::string& name) {
  if (const auto found = waiting_.find(name); found != waiting_.end()) return found->second;
  if (!resident_.contains(name)) fail("there is no variable named '{}'", name);
  // Between runs only the persistent buffers matter.
  for (int device = 0; device < std::ssize(devices_); ++device) {
    release_pages(device, {devices_[device].persistent_bytes, devices_[device].own.bytes});
  }
  const VariableSlot& slot = *resident_[name];
  Tensor tensor(slot.type.shape, slot.type.dtype);
  const auto device_of = [&](int buffer) { return program_->buffers[buffer].device; };
  const auto own = std::ranges::find_if(slot.buffers, [&](int buffer) { return is_own(device_of(buffer)); });
  if (own != slot.buffers.end()) download({*own, 0, tensor.bytes()}, tensor.data());
  if (slot.buffers.size() + program_->twins.size() < devices_.size()) {
    backend_.broadcast(tensor.data(), tensor.bytes(), backend_.devices()[device_of(slot.buffers[0])].rank);
  }
  return tensor;
}

void Arenas::set_variable(const std::string& name, Tensor value) {
  const auto found = resident_.find(name);
  if (found == resident_.end()) {
    waiting_[name] = std::move(value);
    return;
  }
  if (value.type() != found->second->type) {
    fail("the variable '{}' is {}, and cannot be given a tensor of {}", name, to_string(found->second->type.shape),
         to_string(value.shape()));
  }
  for (int buffer : found->second->buffers) upload({buffer, 0, value.bytes()}, value.data());
}

}  // namespace ortrain
