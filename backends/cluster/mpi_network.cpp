#include <mpi.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <thread>

#include "backends/cluster/network.h"
#include "runtime/error.h"

namespace ortrain {
namespace {

// MPI counts in int, so long messages go in lengths of this many elements.
constexpr int64_t kLongest = int64_t{1} << 27;

void start_mpi() {
  int is_started = 0;
  MPI_Initialized(&is_started);
  int threads = MPI_THREAD_SINGLE;
  if (is_started != 0) {
    MPI_Query_thread(&threads);
  } else {
    MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &threads);
    // Finalising waits for all the others. A process that fails just leaves, and the launcher ends the job.
    on_exit([](int status, void*) { status == 0 ? void(MPI_Finalize()) : void(); }, nullptr);
  }
  if (threads < MPI_THREAD_MULTIPLE) fail("this MPI library does not support threads. Use Open MPI 4 or later.");
}

MPI_Comm duplicate_world() {
  MPI_Comm communicator = MPI_COMM_NULL;
  MPI_Comm_dup(MPI_COMM_WORLD, &communicator);
  return communicator;
}

// MPI's own errors are fatal by default, with its message, which is all that could be done about them.
class MpiNetwork final : public Network {
 public:
  explicit MpiNetwork(double timeout_seconds) : timeout_(timeout_seconds) {
    MPI_Comm_rank(host_, &rank_);
    MPI_Comm_size(host_, &size_);
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }

  std::vector<std::string> all_gather(const std::string& mine) override {
    const int length = static_cast<int>(mine.size());
    std::vector<int> lengths(size_);
    std::vector<MPI_Request> request(1);
    MPI_Iallgather(&length, 1, MPI_INT, lengths.data(), 1, MPI_INT, host_, request.data());
    finish(request);
    std::vector<int> starts(size_ + 1);
    std::partial_sum(lengths.begin(), lengths.end(), starts.begin() + 1);
    std::string all(starts.back(), '\0');
    MPI_Iallgatherv(mine.data(), length, MPI_CHAR, all.data(), lengths.data(), starts.data(), MPI_CHAR, host_,
                    request.data());
    finish(request);
    std::vector<std::string> result;
    for (int rank = 0; rank < size_; ++rank) result.push_back(all.substr(starts[rank], lengths[rank]));
    return result;
  }

  void broadcast(void* data, int64_t bytes, int from_rank) override {
    std::vector<MPI_Request> requests;
    in_lengths(data, bytes, 1, [&](void* start, int count) {
      MPI_Ibcast(start, count, MPI_BYTE, from_rank, host_, &requests.emplace_back());
    });
    finish(requests);
  }

  void open_channels(int count) override {
    while (std::ssize(channels_) < count) channels_.push_back(duplicate_world());
  }

  void all_reduce(int channel, const std::vector<CollectiveTensor>& tensors, const std::vector<void*>& data) override {
    std::vector<MPI_Request> requests;
    for (size_t i = 0; i < tensors.size(); ++i) {
      const auto [dtype, count, combiner] = tensors[i];
      check(dtype == DType::f32 || dtype == DType::f64, "an all-reduce of {} between CPU devices", name_of(dtype));
      MPI_Op op = combiner == Combiner::sum ? MPI_SUM : (combiner == Combiner::max ? MPI_MAX : MPI_MIN);
      MPI_Datatype type = dtype == DType::f32 ? MPI_FLOAT : MPI_DOUBLE;
      in_lengths(data[i], count, size_of(dtype), [&](void* start, int length) {
        MPI_Iallreduce(MPI_IN_PLACE, start, length, type, op, channels_[channel], &requests.emplace_back());
      });
    }
    finish(requests);
  }

  void exchange(const std::vector<Parcel>& parcels) override {
    std::vector<MPI_Request> requests;
    for (const Parcel& parcel : parcels) {
      in_lengths(parcel.data, parcel.bytes, 1, [&](void* start, int count) {
        MPI_Request* request = &requests.emplace_back();
        parcel.sends ? MPI_Isend(start, count, MPI_BYTE, parcel.peer_rank, parcel.tag, parcels_, request)
                     : MPI_Irecv(start, count, MPI_BYTE, parcel.peer_rank, parcel.tag, parcels_, request);
      });
    }
    finish(requests);
  }

 private:
  static void in_lengths(void* data, int64_t count, int64_t element_bytes,
                         const std::function<void(void*, int)>& visit) {
    for (int64_t done = 0; done < count; done += kLongest) {
      visit(static_cast<std::byte*>(data) + done * element_bytes, static_cast<int>(std::min(kLongest, count - done)));
    }
  }

  // MPI's own waits spin, which would take a core from the kernels, and never give up.
  void finish(std::vector<MPI_Request>& requests) const {
    constexpr int kEagerPolls = 64;
    const auto began = std::chrono::steady_clock::now();
    for (int64_t poll = 0;; ++poll) {
      int is_done = 0;
      MPI_Testall(static_cast<int>(requests.size()), requests.data(), &is_done, MPI_STATUSES_IGNORE);
      if (is_done != 0) return;
      if (poll >= kEagerPolls && poll % 4 == 0) std::this_thread::sleep_for(std::chrono::microseconds(50));
      if (std::chrono::steady_clock::now() - began > timeout_) give_up();
    }
  }

  [[noreturn]] void give_up() const {
    const std::string message = text(
        "ortrain: rank {} has waited {:g} s for the other ranks, so one of them has hung or died. Ending the job; "
        "--resume goes on from the last checkpoint, and ORTRAIN_RANK_TIMEOUT sets the wait in seconds.\n",
        rank_, timeout_.count());
    std::fputs(message.c_str(), stderr);
    MPI_Abort(MPI_COMM_WORLD, 1);
    std::_Exit(1);
  }

  std::chrono::duration<double> timeout_;
  MPI_Comm host_ = duplicate_world();
  MPI_Comm parcels_ = duplicate_world();
  std::vector<MPI_Comm> channels_;
  int rank_ = 0;
  int size_ = 1;
};

}  // namespace

extern "C" Network* ortrain_open_network(double timeout_seconds) {
  start_mpi();
  return new MpiNetwork(timeout_seconds);
}

}  // namespace ortrain
