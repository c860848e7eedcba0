// NCCL's functions. Ranks talk through files in a folder that the unique id names, so they may be one thread's GPUs,
// threads or processes. The end of a group sends all that it has to, and then waits for all that it must receive.
#include <nccl.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <optional>
#include <thread>
#include <utility>

#include "tests/cuda/stand_in/machine.h"

using namespace ortrain;
using namespace ortrain::stand_in;
namespace fs = std::filesystem;

struct ncclComm {
  fs::path folder;
  int rank = 0;
  int size = 0;
  int device = 0;
  std::optional<std::thread::id> maker;  // If one thread has made all the ranks.
  std::map<int, int64_t> sent;
  std::map<int, int64_t> received;

  // If that thread drives them, what is not there at the end of a group never comes.
  bool has_one_thread() const { return maker == std::this_thread::get_id(); }
};

namespace {

constexpr auto kPatience = std::chrono::seconds(60);

struct Call {
  enum class Kind { all_reduce, send, receive };

  Kind kind;
  ncclComm* communicator;
  cudaStream_t stream;
  const void* source;
  void* target;
  size_t count;
  ncclDataType_t type;
  ncclRedOp_t operation = ncclSum;
  int peer = 0;

  DType dtype() const {
    const std::map<ncclDataType_t, DType> known{{ncclFloat32, DType::f32},
                                                {ncclFloat64, DType::f64},
                                                {ncclBfloat16, DType::bf16},
                                                {ncclFloat16, DType::f16},
                                                {ncclInt64, DType::i64}};
    demand(known.contains(type), "a collective has an unknown type");
    return known.at(type);
  }
  int64_t bytes() const { return static_cast<int64_t>(count) * (type == ncclUint8 ? 1 : size_of(dtype())); }
  // What the other ranks' calls must agree with.
  std::string summary() const {
    return text("{} of {} elements of type {}",
                kind == Kind::all_reduce ? text("all-reduce {}", int{operation}) : "transfer", count, int{type});
  }
};

struct Group {
  int depth = 0;
  std::vector<ncclComm*> joining;
  std::vector<Call> calls;
};

thread_local Group group;

// Unlike guarded(), this holds no lock, since other threads must get on while this one waits for them.
template <typename Body>
ncclResult_t call(Body body) {
  try {
    body();
    return ncclSuccess;
  } catch (const Breach& breach) {
    this_thread().last_breach = breach.what();
    return ncclInvalidUsage;
  }
}

fs::path letter(const ncclComm& communicator, int from, int to, int64_t number) {
  return communicator.folder / text("{}-{}-{}", from, to, number);
}

void post(const Call& call, int peer) {
  ncclComm& from = *call.communicator;
  demand(peer >= 0 && peer < from.size, "there is no rank {}", peer);
  const fs::path path = letter(from, from.rank, peer, from.sent[peer]++);
  const fs::path draft = path.string() + ".draft";
  (std::ofstream(draft, std::ios::binary) << call.summary() << '\n')
      .write(static_cast<const char*>(call.source), call.bytes());
  fs::rename(draft, path);
}

std::vector<char> collect(const Call& call, int peer) {
  ncclComm& to = *call.communicator;
  const fs::path path = letter(to, peer, to.rank, to.received[peer]++);
  for (const auto deadline = std::chrono::steady_clock::now() + kPatience; !fs::exists(path);) {
    demand(!to.has_one_thread() && std::chrono::steady_clock::now() < deadline,
           "rank {} would wait for ever: rank {} has no call to match its {}", to.rank, peer, call.summary());
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
  std::ifstream file(path, std::ios::binary);
  std::string summary;
  std::getline(file, summary);
  demand(summary == call.summary(), "collectives differ: rank {} has {} where rank {} has {}", to.rank, call.summary(),
         peer, summary);
  std::vector<char> data(call.bytes());
  file.read(data.data(), call.bytes());
  fs::remove(path);
  return data;
}

// In the order of the ranks, so that all get the same bits.
void reduce(const Call& call) {
  const DType dtype = call.dtype();
  std::memcpy(call.target, collect(call, 0).data(), call.bytes());
  for (int peer = 1; peer < call.communicator->size; ++peer) {
    const std::vector<char> data = collect(call, peer);
    for (int64_t i = 0; i < static_cast<int64_t>(call.count); ++i) {
      const double a = read_element(call.target, dtype, i);
      const double b = read_element(data.data(), dtype, i);
      const double extreme = call.operation == ncclMax ? std::max(a, b) : std::min(a, b);
      write_element(call.target, dtype, i, call.operation == ncclSum ? a + b : extreme);
    }
  }
  if (machine().settings.sums_are_damaged) static_cast<std::byte*>(call.target)[call.bytes() / 2] ^= std::byte{1};
}

void check_memory_and_order(const std::vector<Call>& calls) {
  const std::lock_guard lock(machine().mutex);
  const int current = this_thread().device;
  Clock all_reducing;
  for (const Call& call : calls) {
    ++machine().counts.nccl_calls;
    demand(machine().stream(call.stream).device == call.communicator->device,
           "a communicator of GPU {} is given a stream of GPU {}", call.communicator->device, call.stream->device);
    this_thread().device = call.communicator->device;
    CUstream_st& stream = machine().begin_call(call.stream);
    machine().counts.last_caller[stream.device] = std::this_thread::get_id();
    this_thread().device = current;
    if (call.kind == Call::Kind::all_reduce) all_reducing.join(stream.clock);
    if (call.source != nullptr) machine().use(stream, call.source, call.bytes(), false, "a collective");
    if (call.target != nullptr) machine().use(stream, call.target, call.bytes(), true, "a collective");
    stream.hangs = stream.hangs || machine().settings.collectives_hang;
  }
  // No rank's all-reduce ends before every rank has come to it; but the others' may end later.
  for (const Call& call : calls) {
    if (call.kind != Call::Kind::all_reduce) continue;
    Clock reached = all_reducing;
    for (const Call& other : calls) {
      if (other.stream != call.stream && other.stream->slot < reached.ticks.size()) --reached.ticks[other.stream->slot];
    }
    call.stream->clock.join(reached);
  }
}

// Tells the machine of a thread whose collective waits for other threads of its process.
class AmongThreads {
 public:
  explicit AmongThreads(const ncclComm& communicator) : count_(communicator.maker && !communicator.has_one_thread()) {
    add(count_);
  }
  ~AmongThreads() { add(-count_); }
  AmongThreads(const AmongThreads&) = delete;
  AmongThreads& operator=(const AmongThreads&) = delete;

 private:
  static void add(int count) {
    const std::lock_guard lock(machine().mutex);
    machine().threads_in_collectives += count;
  }

  int count_;
};

void run(const std::vector<Call>& calls) {
  if (calls.empty()) return;
  const AmongThreads among_threads(*calls[0].communicator);
  check_memory_and_order(calls);
  for (const Call& call : calls) {
    if (call.kind == Call::Kind::send) post(call, call.peer);
    for (int peer = 0; peer < call.communicator->size && call.kind == Call::Kind::all_reduce; ++peer) post(call, peer);
  }
  for (const Call& call : calls) {
    if (call.kind == Call::Kind::all_reduce) reduce(call);
    if (call.kind == Call::Kind::receive) std::memcpy(call.target, collect(call, call.peer).data(), call.bytes());
  }
  for (const Call& call : calls) {
    demand(!call.communicator->has_one_thread() || fs::is_empty(call.communicator->folder),
           "a send would wait for ever: no receive matches it");
  }
}

void join(const std::vector<ncclComm*>& joining) {
  if (!joining.empty() && machine().settings.connecting_hangs) std::this_thread::sleep_for(kPatience);
  for (ncclComm* communicator : joining) {
    const auto fellows = [&](auto condition) {
      return std::ranges::count_if(
          joining, [&](const ncclComm* other) { return other->folder == communicator->folder && condition(*other); });
    };
    if (fellows([](const ncclComm&) { return true; }) == communicator->size)
      communicator->maker = std::this_thread::get_id();
    demand(fellows([&](const ncclComm& other) { return other.device == communicator->device; }) == 1,
           "two ranks are on GPU {}", communicator->device);
  }
}

ncclResult_t add(const Call& added) {
  return call([&] {
    demand(group.depth > 0 || !added.communicator->has_one_thread() || added.communicator->size == 1,
           "a thread that drives several GPUs calls NCCL outside a group");
    if (group.depth == 0) return run({added});
    group.calls.push_back(added);
  });
}

}  // namespace

const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclRemoteError ? "remote error" : "invalid usage";
}
const char* ncclGetLastError(ncclComm_t /*comm*/) { return this_thread().last_breach.c_str(); }

ncclResult_t ncclGetVersion(int* version) {
  *version = machine().settings.nccl_version > 0 ? machine().settings.nccl_version : NCCL_VERSION_CODE;
  return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* uniqueId) {
  *uniqueId = {};
  (fs::temp_directory_path() / "ortrain-nccl-XXXXXX").string().copy(uniqueId->internal, sizeof(uniqueId->internal) - 1);
  return mkdtemp(uniqueId->internal) == nullptr ? ncclSystemError : ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank) {
  return call([&] {
    demand(rank >= 0 && rank < nranks && fs::is_directory(commId.internal), "a rank or a unique id is not valid");
    *comm = new ncclComm{.folder = commId.internal, .rank = rank, .size = nranks, .device = this_thread().device};
    if (group.depth > 0) group.joining.push_back(*comm);
  });
}

// The last rank to leave removes the folder.
ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  const std::unique_ptr<ncclComm> gone(comm);
  const auto farewell = [&](int rank) { return comm->folder / text("left-{}", rank); };
  std::ofstream(farewell(comm->rank)).close();
  std::error_code ignored;
  for (int rank = 0; rank < comm->size; ++rank) {
    if (!fs::exists(farewell(rank), ignored)) return ncclSuccess;
  }
  fs::remove_all(comm->folder, ignored);
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t /*comm*/, ncclResult_t* asyncError) {
  *asyncError = machine().settings.collectives_report_errors ? ncclRemoteError : ncclSuccess;
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  ++group.depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  return call([&] {
    demand(group.depth > 0, "a group that has not begun is ended");
    if (--group.depth > 0) return;
    const Group ended = std::exchange(group, {});
    join(ended.joining);
    run(ended.calls);
  });
}

ncclResult_t ncclAllReduce(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
  return add({Call::Kind::all_reduce, comm, stream, sendbuff, recvbuff, count, datatype, op});
}

ncclResult_t ncclSend(const void* sendbuff, size_t count, ncclDataType_t datatype, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return add({Call::Kind::send, comm, stream, sendbuff, nullptr, count, datatype, ncclSum, peer});
}

ncclResult_t ncclRecv(void* recvbuff, size_t count, ncclDataType_t datatype, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return add({Call::Kind::receive, comm, stream, nullptr, recvbuff, count, datatype, ncclSum, peer});
}
