// CPU devices that behave as other hardware might.
#pragma once

#include <thread>

#include "runtime/backend.h"
#include "runtime/random.h"

namespace ortrain::testing {

struct Disguise {
  // Every kernel and collective is held up for a random time, so streams overtake each other wherever they may.
  bool delays = false;
  bool has_all_reduce = true;
  bool shares_host_memory = true;
  // The last device is of another model, on which every kernel takes this much longer.
  std::chrono::milliseconds last_device_lag{0};
  // If set, the devices are described as slow and this many seconds apart, so that a plan has waits to fill.
  double latency = 0;
  // If set, so many devices are of one process. That is good only for planning.
  int devices_in_a_rank = 0;
  int rank = 0;
};

class DisguisedBackend final : public Backend {
 public:
  DisguisedBackend(std::unique_ptr<Backend> real, Disguise disguise) : real_(std::move(real)), disguise_(disguise) {
    infos_ = real_->devices();
    for (DeviceInfo& device : infos_) {
      device.shares_host_memory = disguise.shares_host_memory;
      if (disguise.devices_in_a_rank > 0) device.rank = (&device - infos_.data()) / disguise.devices_in_a_rank;
      if (disguise.latency == 0) continue;
      device.flops_per_second = 2e8;
      device.launch_seconds = 1e-6;
      device.link_latency_seconds = disguise.latency;
      device.link_bytes_per_second = 2.5e7;
    }
    if (disguise.last_device_lag.count() > 0) infos_.back().model = "a slow model";
  }

  const BackendOptions& options() const override { return real_->options(); }
  int rank() const override { return disguise_.rank; }
  // As a GPU, it has bands joined to their halos.
  bool reads_bands(const Op& op, int input) const override {
    return disguise_.shares_host_memory && real_->reads_bands(op, input);
  }
  std::optional<int64_t> overhead_bytes(const Op& op, const Signature& signature) const override {
    return real_->overhead_bytes(op, signature);
  }
  std::shared_ptr<const Kernel> make_kernel(int device, const KernelRequest& request) override {
    return std::make_shared<SlowKernel>(real_->make_kernel(device, request));
  }
  Memory allocate(int device, int64_t bytes) override { return real_->allocate(device, bytes); }
  Memory allocate_host(int64_t bytes) override { return real_->allocate_host(bytes); }
  std::unique_ptr<Stream> make_stream(int device) override {
    const bool is_last = device + 1 == std::ssize(infos_);
    return std::make_unique<SlowStream>(*this, real_->make_stream(device), disguise_.last_device_lag * int{is_last});
  }
  std::unique_ptr<Event> make_event(int device, bool timed) override { return real_->make_event(device, timed); }
  bool can_all_reduce(const std::vector<int>& /*devices*/) const override { return disguise_.has_all_reduce; }
  void all_reduce(const std::vector<CollectiveTensor>& tensors, const std::vector<CollectiveMember>& members) override {
    std::vector<CollectiveMember> real_members = members;
    for (CollectiveMember& member : real_members) member.stream = &dynamic_cast<SlowStream&>(*member.stream).delayed();
    real_->all_reduce(tensors, real_members);
  }

 private:
  class SlowStream final : public Stream {
   public:
    SlowStream(DisguisedBackend& backend, std::unique_ptr<Stream> real, std::chrono::milliseconds lag)
        : backend_(backend), real_(std::move(real)), lag_(lag) {}

    Stream& delayed() {
      const float draw = uniform(1, ++backend_.draws_);
      if (backend_.disguise_.delays && draw < 0.2F) {
        real_->call([draw] { std::this_thread::sleep_for(std::chrono::duration<float>(draw / 100)); });
      }
      if (lag_.count() > 0) real_->call([lag = lag_] { std::this_thread::sleep_for(lag); });
      return *real_;
    }
    void record(Event& event) override { real_->record(event); }
    void wait(const Event& event) override { real_->wait(event); }
    void copy(void* target, int target_device, const void* source, int source_device, int64_t bytes) override {
      delayed().copy(target, target_device, source, source_device, bytes);
    }
    void call(std::function<void()> function) override { delayed().call(std::move(function)); }
    void synchronize() override { real_->synchronize(); }

   private:
    DisguisedBackend& backend_;
    std::unique_ptr<Stream> real_;
    std::chrono::milliseconds lag_;
  };

  class SlowKernel final : public Kernel {
   public:
    explicit SlowKernel(std::shared_ptr<const Kernel> real) : real_(std::move(real)) {}

    std::string name() const override { return real_->name(); }
    int64_t workspace_bytes() const override { return real_->workspace_bytes(); }
    int64_t kept_bytes() const override { return real_->kept_bytes(); }
    void launch(Stream& stream, const KernelArguments& arguments, const std::string& layer) const override {
      real_->launch(dynamic_cast<SlowStream&>(stream).delayed(), arguments, layer);
    }

   private:
    std::shared_ptr<const Kernel> real_;
  };

  std::unique_ptr<Backend> real_;
  Disguise disguise_;
  uint64_t draws_ = 0;
};

}  // namespace ortrain::testing
