// What the processes of one job need of each other.
#pragma once

#include "runtime/backend.h"

namespace ortrain {

// Every call blocks. If the others do not answer within the timeout, it ends the whole job with a message.
class Network {
 public:
  virtual ~Network() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;

  // For the thread that issues work.
  virtual std::vector<std::string> all_gather(const std::string& mine) = 0;
  virtual void broadcast(void* data, int64_t bytes, int from_rank) = 0;

  // For the streams of CPU devices. A process's n-th device uses channel n, and reduces with the others' n-th devices.
  virtual void open_channels(int count) = 0;
  virtual void all_reduce(int channel, const std::vector<CollectiveTensor>& tensors,
                          const std::vector<void*>& data) = 0;

  struct Parcel {
    int peer_rank = 0;
    int tag = 0;  // Parcels with one tag between two processes pair up in order.
    bool sends = false;
    void* data = nullptr;
    int64_t bytes = 0;
  };
  virtual void exchange(const std::vector<Parcel>& parcels) = 0;
};

inline constexpr const char* kNetworkPluginFile = "libortrain_mpi.so";
inline constexpr const char* kNetworkPluginSymbol = "ortrain_open_network";

// The caller owns the result.
extern "C" Network* ortrain_open_network(double timeout_seconds);

}  // namespace ortrain
