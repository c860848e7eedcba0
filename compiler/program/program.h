// A fixed program: buffers at planned offsets, and one issue order of instructions over the devices' streams.
#pragma once

#include <array>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "runtime/backend.h"

namespace ortrain {

// Each device has an arena in each tier: its own memory, pinned host memory, and a spill file.
enum class Tier { device, host, disk };
inline constexpr int kTierCount = 3;

enum class BufferRole { weights, optimizer_state, activations, gradients, workspace, communication };
inline constexpr int kRoleCount = 6;
const char* name_of(BufferRole role);

// Described GPUs have no ranks, and are taken to have a process on each machine.
inline bool share_a_process(const DeviceInfo& a, const DeviceInfo& b) {
  return a.rank == b.rank && a.machine == b.machine;
}

struct Buffer {
  int device = 0;
  Tier tier = Tier::device;
  int64_t bytes = 0;
  BufferRole role = BufferRole::activations;
  std::string layer;
  // Has its memory to itself, and holds its content from one run to the next.
  bool persistent = false;
  int64_t offset = -1;  // In its arena; negative if no instruction uses the buffer.
};

// Bytes of a buffer. An empty operand has no buffer.
struct Span {
  int buffer = -1;
  int64_t offset = 0;
  int64_t bytes = 0;

  bool operator==(const Span&) const = default;
};

// The streams of one device. Loads and stores go to and from the host, the disk and the feed.
enum class Lane { compute, copy, collective, load, store };
inline constexpr int kLaneCount = 5;
const char* name_of(Lane lane);

struct Launch {
  OpPtr op;
  std::shared_ptr<const Kernel> kernel;
  std::vector<Span> inputs;  // The op's, and then their bands.
  std::vector<Span> outputs;
  Span workspace;
  Span kept;
  // For each output, the inputs whose memory it may take over, a bit each.
  std::vector<uint64_t> may_overwrite;
  double flops = 0;
  int64_t bytes_moved = 0;
};

struct Copy {
  Span target;
  Span source;
};

// A collective is one instruction on each of its devices, standing together in ascending order of device.
struct AllReduce {
  std::vector<int> devices;
  std::vector<CollectiveTensor> tensors;
  std::vector<Span> spans;
  std::vector<int> twins;  // They take part too, but have no instructions here.

  std::vector<int> members() const;
};

struct Message {
  int peer = 0;
  Span span;
};

// Copies between processes, as a collective. Messages between two devices pair up in order.
struct Exchange {
  std::vector<int> devices;
  std::vector<Message> sends;
  std::vector<Message> receives;
};

// From the feed, and to it. Their spans are in memory that the host can touch.
struct ReadInput {
  std::string name;
  Region region;
  Span target;
};

struct WriteOutput {
  std::string name;
  Region region;
  Span source;
};

// Scratch is written before it is read, and an update is both read and written.
enum class Access { read, write, scratch, update };

struct Tiles;

// A pass over a device's tiles; see loop.h. To the rest of the program it is one long kernel on the compute stream.
// Only loops touch spilled values, and they meet the feed themselves.
struct Loop {
  std::vector<std::pair<Span, Access>> spans;  // Of its operands, those that it only reads first.
  Span workspace;
  Span staging;
  std::shared_ptr<const Tiles> tiles;
};

struct Instruction {
  int device = 0;
  Lane lane = Lane::compute;
  std::string layer;
  std::variant<Launch, Copy, AllReduce, Exchange, ReadInput, WriteOutput, Loop> action;
  // The instructions on other streams whose events it waits for: earlier ones, and those of the run before.
  std::vector<int> waits;
  std::vector<int> waits_for_previous_run;

  int stream() const { return device * kLaneCount + static_cast<int>(lane); }
  template <typename T>
  const T* as() const {
    return std::get_if<T>(&action);
  }
  // The devices of its collective; null if it is none.
  const std::vector<int>* collective() const;
};

struct VariableSlot {
  std::string name;
  std::string group;
  TensorType type;
  std::vector<int> buffers;  // One on each lowered device that holds it.
};

struct ConstantSlot {
  std::shared_ptr<const Tensor> tensor;
  int buffer = 0;
};

struct ProgramPort {
  std::string name;
  TensorType type;
};

struct Program {
  std::vector<DeviceInfo> devices;
  std::vector<std::array<int64_t, kTierCount>> arena_bytes;  // By device.
  std::vector<Buffer> buffers;
  std::vector<Instruction> instructions;
  std::vector<VariableSlot> variables;
  std::vector<ConstantSlot> constants;
  std::vector<ProgramPort> inputs;
  std::vector<ProgramPort> outputs;
  // Devices with no buffers or instructions here, each with the device that does the same on other samples. They are
  // other processes', or only described.
  std::map<int, int> twins;

  // The device whose buffers and instructions tell of this one.
  int stand_in_for(int device) const { return twins.contains(device) ? twins.at(device) : device; }
  // The devices that hold a variable, twins included, each with the buffer that tells where.
  std::map<int, int> holders_of(const VariableSlot& slot) const;
  int stream_count() const { return static_cast<int>(devices.size()) * kLaneCount; }
  int64_t arena(int device, Tier tier) const { return arena_bytes[device][static_cast<int>(tier)]; }
  // How many instructions from `first` on are issued as one: all of a collective, or else just that one.
  int issued_together(int first) const;
};

// Visits the spans that are not empty, reads first.
void for_each_span(Instruction& instruction, const std::function<void(Span&, Access)>& visit);
void for_each_span(const Instruction& instruction, const std::function<void(const Span&, Access)>& visit);

// The first and last instruction that touch a buffer. Persistent buffers live through the whole program.
struct Lifetime {
  int first = -1;
  int last = -1;

  bool is_used() const { return first >= 0; }
  bool overlaps(const Lifetime& other) const { return first <= other.last && other.first <= last; }
};
std::vector<Lifetime> accessed_during(const Program& program);
std::vector<Lifetime> lifetimes(const Program& program);

// What an instruction does, in a few words: "Convolution", "peer copy", "all-reduce".
std::string kind_of(const Program& program, const Instruction& instruction);
// The bytes that an instruction moves between devices or tiers.
int64_t transferred_bytes(const Instruction& instruction);
// The ports, variables and collectives: what processes that run one program must agree on.
std::string communication_of(const Program& program);
std::string to_string(const Program& program);
// A box for each stream, with an arrow for each wait.
std::string to_dot(const Program& program);

}  // namespace ortrain
