#include "backends/cluster/backend.h"

#include <algorithm>
#include <cstdlib>
#include <sstream>

#include "runtime/error.h"
#include "runtime/plugin.h"

namespace ortrain {
namespace {

std::string serialized(const std::vector<DeviceInfo>& devices, int processes_on_machine) {
  std::string lines;
  for (const DeviceInfo& device : devices) {
    const int64_t memory = device.memory_bytes / (device.shares_host_memory ? processes_on_machine : 1);
    lines += text("{} :{} {} {} {} {} {} {} {} {}\n", device.name, device.uuid, memory, device.flops_per_second,
                  device.memory_bytes_per_second, device.link_bytes_per_second, device.link_latency_seconds,
                  device.host_bytes_per_second, device.launch_seconds, device.model);
  }
  return lines;
}

// `device` gives what all devices of one kind share.
void append_parsed(const std::string& lines, DeviceInfo device, std::vector<DeviceInfo>& devices) {
  std::istringstream stream(lines);
  while (stream >> device.name >> device.uuid >> device.memory_bytes >> device.flops_per_second >>
         device.memory_bytes_per_second >> device.link_bytes_per_second >> device.link_latency_seconds >>
         device.host_bytes_per_second >> device.launch_seconds) {
    std::getline(stream.ignore(), device.model);
    device.uuid.erase(0, 1);  // The colon that keeps an empty one a word.
    device.name = text("{}@{}", device.name, device.rank);
    devices.push_back(device);
  }
}

void require_distinct_gpus(const std::vector<DeviceInfo>& devices) {
  for (const DeviceInfo& device : devices) {
    const DeviceInfo& first = *std::ranges::find(devices, device.uuid, &DeviceInfo::uuid);
    if (&first == &device || device.uuid.empty()) continue;
    fail("{} and {} are the same GPU, which NCCL refuses. Leave out --devices, and the ranks share out the GPUs.",
         first.name, device.name);
  }
}

class ClusterBackend final : public Backend {
 public:
  ClusterBackend(std::unique_ptr<Backend> own, std::unique_ptr<Network> network, const Neighbours& neighbours)
      : network_(std::move(network)), own_(std::move(own)) {
    const bool is_cpu = own_->devices()[0].shares_host_memory;
    const std::vector<std::string> kinds =
        network_->all_gather(text("{} in {}", is_cpu ? "CPU devices" : "GPUs", name_of(own_->options().precision)));
    for (size_t rank = 1; rank < kinds.size(); ++rank) {
      if (kinds[rank] != kinds[0])
        fail("the ranks disagree on the devices: rank 0 has {}, but rank {} has {}.", kinds[0], rank, kinds[rank]);
    }
    const std::vector<std::string> all = network_->all_gather(serialized(own_->devices(), neighbours.count));
    for (int rank = 0; rank < network_->size(); ++rank) {
      DeviceInfo kind = own_->devices()[0];
      kind.rank = rank;
      kind.machine = neighbours.machine_of_rank[rank];
      first_of_rank_.push_back(static_cast<int>(infos_.size()));
      append_parsed(all[rank], kind, infos_);
      is_even_ = is_even_ && infos_.size() == (rank + 1) * own_->devices().size();
    }
    if (!is_cpu) {
      require_distinct_gpus(infos_);
      agree_on_direct_links();
      gpus_ = &dynamic_cast<GpuBackend&>(*own_);
      gpus_->join({first_of_rank_[network_->rank()], static_cast<int>(infos_.size()),
                   [this](void* data, int64_t bytes) { broadcast(data, bytes, 0); }});
    } else if (is_even_) {
      network_->open_channels(static_cast<int>(own_->devices().size()));
    }
  }

  const BackendOptions& options() const override { return own_->options(); }
  int rank() const override { return network_->rank(); }

  bool reads_bands(const Op& op, int input) const override { return own_->reads_bands(op, input); }
  std::optional<int64_t> overhead_bytes(const Op& op, const Signature& signature) const override {
    return own_->overhead_bytes(op, signature);
  }
  // Another process's kernels never run here: only their sizes matter, and one of our devices stands in for those.
  std::shared_ptr<const Kernel> make_kernel(int device, const KernelRequest& request) override {
    return own_->make_kernel(local(device) % static_cast<int>(own_->devices().size()), request);
  }
  Memory allocate(int device, int64_t bytes) override { return own_->allocate(local(device), bytes); }
  Memory allocate_host(int64_t bytes) override { return own_->allocate_host(bytes); }
  std::unique_ptr<Stream> make_stream(int device) override { return own_->make_stream(local(device)); }
  std::unique_ptr<Stream> make_urgent_stream(int device) override { return own_->make_urgent_stream(local(device)); }
  std::unique_ptr<Event> make_event(int device, bool timed) override { return own_->make_event(local(device), timed); }

  bool can_all_reduce(const std::vector<int>& devices) const override {
    if (devices.size() == infos_.size()) return gpus_ != nullptr || is_even_;
    return gpus_ == nullptr && infos_[devices.front()].rank == infos_[devices.back()].rank;
  }

  void all_reduce(const std::vector<CollectiveTensor>& tensors, const std::vector<CollectiveMember>& members) override {
    std::vector<CollectiveMember> own;
    for (const CollectiveMember& member : members) {
      if (member.stream != nullptr) own.push_back({local(member.device), member.stream, member.tensors});
    }
    if (gpus_ != nullptr) return gpus_->all_reduce_world(tensors, own);
    if (own.size() > 1) own_->all_reduce(tensors, own);
    if (own.size() == members.size()) return;
    for (const CollectiveMember& member : own) {
      member.stream->call([this, tensors, member] { network_->all_reduce(member.device, tensors, member.tensors); });
    }
  }

  void exchange(const std::vector<Transfer>& transfers) override {
    gpus_ != nullptr ? exchange_between_gpus(transfers) : exchange_between_cpus(transfers);
  }

  void broadcast(void* data, int64_t bytes, int from_rank) override { network_->broadcast(data, bytes, from_rank); }
  std::vector<std::string> all_gather(const std::string& own) override { return network_->all_gather(own); }

 private:
  int local(int device) const { return device - first_of_rank_[infos_[device].rank]; }

  // NCCL would use the very links that a rank has found broken or been told to avoid, and both ends must choose alike.
  void agree_on_direct_links() {
    const bool are_sound = own_->can_all_reduce({0});
    if (std::ranges::count(network_->all_gather(are_sound ? "sound" : ""), "") > 0) setenv("NCCL_P2P_DISABLE", "1", 1);
  }

  void exchange_between_gpus(const std::vector<Transfer>& transfers) {
    std::vector<GpuTransfer> ends;
    for (const Transfer& transfer : transfers) {
      const auto direction = transfer.sends ? GpuTransfer::Direction::send : GpuTransfer::Direction::receive;
      ends.push_back({direction, transfer.stream, transfer.data, transfer.bytes, transfer.peer});
    }
    gpus_->transfer(ends);
  }

  void exchange_between_cpus(const std::vector<Transfer>& transfers) {
    constexpr int kTagsPerSender = 128;  // MPI promises tags up to 2^15 - 1.
    std::map<Stream*, std::vector<Network::Parcel>> by_stream;
    for (const auto& [device, peer, sends, stream, data, bytes] : transfers) {
      const int tag = local(sends ? device : peer) * kTagsPerSender + local(sends ? peer : device);
      by_stream[stream].push_back({infos_[peer].rank, tag, sends, data, bytes});
    }
    for (auto& [stream, parcels] : by_stream) {
      stream->call([this, parcels = std::move(parcels)] { network_->exchange(parcels); });
    }
  }

  std::unique_ptr<Network> network_;
  std::unique_ptr<Backend> own_;
  GpuBackend* gpus_ = nullptr;
  std::vector<int> first_of_rank_;
  bool is_even_ = true;  // Every process has as many devices as this one.
};

}  // namespace

std::unique_ptr<Backend> make_cluster_backend(std::unique_ptr<Backend> own, std::unique_ptr<Network> network,
                                              const Neighbours& neighbours) {
  return std::make_unique<ClusterBackend>(std::move(own), std::move(network), neighbours);
}

}  // namespace ortrain
