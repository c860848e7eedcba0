// What the executor needs of one kind of device: memory, streams, events, collectives and kernels.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "runtime/op.h"

namespace ortrain {

enum class Precision { fp32, tf32, bf16, fp16 };
const char* name_of(Precision precision);

// Where buffers, workspaces and kept memory start, and where the operands of kernels, which may lie within buffers, do.
inline constexpr int64_t kBufferAlignment = 256;
inline constexpr int64_t kOperandAlignment = 16;

struct DeviceInfo {
  std::string name;   // "cpu:0", "cuda:1", or "h100" for one that is only described.
  std::string model;  // For people: "NVIDIA H100 80GB HBM3".
  int64_t memory_bytes = 0;
  // The device's memory is the host's: host code may touch it, and there is no host tier to spill to.
  bool shares_host_memory = false;
  bool is_only_described = false;
  // Its streams capture and replay work, and once it is warm a thread of its own may issue to it.
  bool replays = false;
  // The same in every process that sees this GPU, whatever its number there.
  std::string uuid;
  // All that a verdict on its results depends on: the model, the driver, the libraries and our own build.
  std::string fingerprint;
  std::vector<Precision> precisions;
  // The process that drives the device, and the machine that it is in.
  int rank = 0;
  int machine = 0;

  // For the cost model: sustained rates, by the direct method's count of arithmetic, in the back end's precision.
  double flops_per_second = 0;
  double memory_bytes_per_second = 0;
  double link_bytes_per_second = 0;  // To another device of the same machine.
  double link_latency_seconds = 0;
  double host_bytes_per_second = 0;  // To the host's memory.
  double launch_seconds = 0;
};

// What a back end is opened with, besides its devices.
struct BackendOptions {
  Precision precision = Precision::fp32;
  bool direct_convolutions = false;  // Rules out Winograd and FFT.
  int threads = 0;                   // For all CPU devices together; 0 for every core.
  bool autotune = false;             // Time the library's candidate algorithms once, and remember the best.
  bool nondeterministic = false;     // Admits engines whose bits differ from run to run.
};

// A packed tensor that holds `region` of a value of the unsplit graph.
struct Operand {
  DType dtype = DType::f32;
  Shape whole;
  Region region;

  Shape shape() const { return shape_of(region); }
  int64_t size() const { return element_count(region); }
  int64_t bytes() const { return size() * size_of(dtype); }
};

// A packed tensor that holds a range of an input's axis 1, and the input's own region of the other axes.
struct Band {
  int input = 0;
  Range rows;
};

// One part of an op's domain. The operands hold exactly what the op reads and writes for that part. The part is never
// empty, but an input may be. Where the part cuts a reduced axis, the output is that part's own partial result.
struct KernelRequest {
  OpPtr op;
  std::vector<Operand> inputs;
  std::vector<Operand> outputs;
  // Inputs that hold the same values at every launch, and whose digested form the kernel may therefore keep.
  std::vector<bool> unchanging;
  // What the planner would like the workspace to stay below. A kernel that cannot may take more.
  int64_t workspace_limit = INT64_MAX;
  // Only for inputs that the back end reads_bands() of. An input's bands ascend and adjoin, and together hold at least
  // its region. It then has no address of its own: those of the bands follow those of all the inputs.
  std::vector<Band> bands;
};

KernelRequest request_part(OpPtr op, const Signature& signature, const Domain& domain, const Region& part);

// Addresses on the kernel's device.
struct KernelArguments {
  std::vector<const void*> inputs;
  std::vector<void*> outputs;
  void* workspace = nullptr;
  void* kept = nullptr;
  // Whether `kept` has yet to be filled. Otherwise it is as this kernel's last launch left it.
  bool fresh = true;
};

class Event {
 public:
  virtual ~Event() = default;
  // Blocks the host until the latest record has been reached. Throws what any stream's earlier work threw.
  virtual void synchronize() = 0;
  virtual bool is_reached() const = 0;
  // Both events must be timed ones of one device, and have been reached.
  virtual double seconds_since(const Event& earlier) const = 0;
};

// Launches and copies, with their addresses and arguments, that one call enqueues again.
class Recording {
 public:
  virtual ~Recording() = default;
  // On the stream that captured it.
  virtual void replay() = 0;
};

// An ordered queue of work on one device. Every call returns at once, and calls come from one thread at a time.
class Stream {
 public:
  virtual ~Stream() = default;
  // The event must be of this stream's device.
  virtual void record(Event& event) = 0;
  // Waits for the event's latest record at the time of this call, on any device. With no record it does nothing.
  virtual void wait(const Event& event) = 0;
  // Each side is memory of a device, counted among this process's own, or of kHost if it came from allocate_host().
  virtual void copy(void* target, int target_device, const void* source, int source_device, int64_t bytes) = 0;
  // Runs host code in the stream's order. It must not call the back end; what it throws comes out of synchronize().
  virtual void call(std::function<void()> function) = 0;
  virtual void synchronize() = 0;
  // Keeps the launches and copies that `enqueue` gives this stream, and runs none. Each must have run once before, and
  // no other work may be under way. Null where the device does not replay, or refuses this work.
  virtual std::unique_ptr<Recording> capture(const std::function<void()>& /*enqueue*/) { return nullptr; }
};

inline constexpr int kHost = -1;

// Making a kernel touches no device, so programs can be planned for devices that are not there.
class Kernel {
 public:
  virtual ~Kernel() = default;
  // The method, for profiles: "winograd 4x4", "cudnn engine 23, tensor cores".
  virtual std::string name() const = 0;
  virtual int64_t workspace_bytes() const { return 0; }
  // Memory that stays the kernel's own from one run of a program to the next, for tables or transformed filters.
  virtual int64_t kept_bytes() const { return 0; }
  // For the cost model: kernels and library calls, and the bytes that they move beyond one pass over the operands.
  virtual int64_t launches() const { return 1; }
  virtual int64_t extra_bytes() const { return 0; }
  // Enqueues the work and allocates no device memory. The kernel outlives the work; the arguments need not.
  // `layer` is for error messages and traces.
  virtual void launch(Stream& stream, const KernelArguments& arguments, const std::string& layer) const = 0;
};

using Memory = std::shared_ptr<std::byte>;

// One device's side of an all-reduce, which combines several tensors in place.
struct CollectiveMember {
  int device = 0;
  Stream* stream = nullptr;  // Null, like the addresses, for a device that another process or thread drives.
  std::vector<void*> tensors;
};

struct CollectiveTensor {
  DType dtype = DType::f32;
  int64_t count = 0;
  Combiner combiner = Combiner::sum;
};

// One end of a copy between devices of different processes.
struct Transfer {
  int device = 0;  // Of this process.
  int peer = 0;
  bool sends = false;
  Stream* stream = nullptr;
  void* data = nullptr;
  int64_t bytes = 0;
};

// Devices are numbered by their position in devices().
class Backend {
 public:
  virtual ~Backend() = default;

  const std::vector<DeviceInfo>& devices() const { return infos_; }
  // Replaces the rate in a device's description with a measured one.
  void set_flops_per_second(int device, double rate) { infos_.at(device).flops_per_second = rate; }
  virtual const BackendOptions& options() const = 0;
  // Which of the devices' ranks this process is.
  virtual int rank() const { return 0; }

  // Whether kernels take this input in bands, so that a device's rows need not be copied to join their halo.
  virtual bool reads_bands(const Op& /*op*/, int /*input*/) const { return false; }
  // What fusion asks of a form of an op: about how many bytes its kernel would move beyond one pass over the operands.
  // Nothing if the back end would rather have the ops that the form stands for.
  virtual std::optional<int64_t> overhead_bytes(const Op& /*op*/, const Signature& /*signature*/) const { return 0; }
  // Throws an Error if the back end cannot run the op in that form.
  virtual std::shared_ptr<const Kernel> make_kernel(int device, const KernelRequest& request) = 0;

  // These throw an Error on a device that is only described.
  virtual Memory allocate(int device, int64_t bytes) = 0;
  virtual Memory allocate_host(int64_t bytes) = 0;  // Pinned, where that matters.
  virtual std::unique_ptr<Stream> make_stream(int device) = 0;
  // One whose work goes ahead of other streams' where they compete: for collectives, which others wait for.
  virtual std::unique_ptr<Stream> make_urgent_stream(int device) { return make_stream(device); }
  virtual std::unique_ptr<Event> make_event(int device, bool timed) = 0;

  // Where this is false, the executor builds the all-reduce from copies and kernels.
  virtual bool can_all_reduce(const std::vector<int>& devices) const = 0;
  // Every member ends with the same bits. Members come in ascending order of device.
  virtual void all_reduce(const std::vector<CollectiveTensor>& tensors,
                          const std::vector<CollectiveMember>& members) = 0;

  // Only a back end of several processes needs these. Transfers between two devices pair up in order, and all of one
  // call proceed together. broadcast() blocks, and replaces host bytes with those of the given rank.
  virtual void exchange(const std::vector<Transfer>& transfers);
  virtual void broadcast(void* /*data*/, int64_t /*bytes*/, int /*from_rank*/) {}
  // Blocks, and gives every rank's text.
  virtual std::vector<std::string> all_gather(const std::string& own) { return {own}; }

 protected:
  std::vector<DeviceInfo> infos_;
};

}  // namespace ortrain
