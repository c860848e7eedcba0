// What the tests of the plug-in share. They run against the stand-in, and unchanged against real GPUs.
#pragma once

#include <gtest/gtest.h>

#include "runtime/plugin.h"

namespace ortrain::testing {

inline const GpuPlugin& plugin() { return *ortrain_gpu_plugin(kGpuPluginVersion); }

inline std::unique_ptr<GpuBackend> open_gpus(const std::vector<std::string>& names,
                                             Precision precision = Precision::fp32) {
  return plugin().open(names, {.precision = precision});
}

inline std::vector<std::string> all_gpus() {
  std::vector<std::string> names;
  for (const DeviceInfo& device : plugin().inventory().devices) names.push_back(device.name);
  return names;
}

// Skips its tests where there is no GPU.
class NeedsGpu : public ::testing::Test {
 protected:
  void SetUp() override {
    if (all_gpus().empty()) GTEST_SKIP() << plugin().inventory().why_unavailable;
  }
};

// The same, and where the GPU lacks the precision.
class InEachPrecision : public NeedsGpu, public ::testing::WithParamInterface<Precision> {
 protected:
  void SetUp() override {
    NeedsGpu::SetUp();
    if (IsSkipped()) return;
    const std::vector<Precision> offered = plugin().inventory().devices.front().precisions;
    if (std::find(offered.begin(), offered.end(), GetParam()) == offered.end()) GTEST_SKIP();
  }
};

#define ORTRAIN_IN_PRECISIONS(suite, ...)                           \
  INSTANTIATE_TEST_SUITE_P(, suite, ::testing::Values(__VA_ARGS__), \
                           [](const auto& info) { return name_of(info.param); })
#define ORTRAIN_IN_EACH_PRECISION(suite) \
  ORTRAIN_IN_PRECISIONS(suite, Precision::fp32, Precision::tf32, Precision::bf16, Precision::fp16)
// One with wide elements and one with narrow ones, for what is slow and does not depend on the arithmetic.
#define ORTRAIN_IN_TWO_PRECISIONS(suite) ORTRAIN_IN_PRECISIONS(suite, Precision::fp32, Precision::bf16)

// A buffer of floats on a device, filled and read by way of pinned memory.
class DeviceFloats {
 public:
  DeviceFloats(Backend& backend, int device, const std::vector<float>& values)
      : device_(device),
        count_(std::ssize(values)),
        host_(backend.allocate_host(bytes())),
        memory_(backend.allocate(device, bytes())),
        stream_(backend.make_stream(device)) {
    std::copy(values.begin(), values.end(), reinterpret_cast<float*>(host_.get()));
    stream_->copy(data(), device, host_.get(), kHost, bytes());
    stream_->synchronize();
  }

  void* data() const { return memory_.get(); }
  int64_t bytes() const { return count_ * size_of(DType::f32); }
  Stream& stream() const { return *stream_; }
  std::vector<float> read() const {
    stream_->copy(host_.get(), kHost, data(), device_, bytes());
    stream_->synchronize();
    const auto* first = reinterpret_cast<const float*>(host_.get());
    return {first, first + count_};
  }

 private:
  int device_;
  int64_t count_;
  Memory host_;
  Memory memory_;
  std::unique_ptr<Stream> stream_;
};

}  // namespace ortrain::testing
