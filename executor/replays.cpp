#include "executor/replays.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "runtime/error.h"
#include "runtime/random.h"
#include "runtime/units.h"
#include "runtime/user_cache.h"

namespace ortrain {
namespace {

constexpr const char* kCacheKind = "replays-v1";
constexpr int64_t kSampleBytes = 64 * kKiB;

// Small positive numbers in every floating-point type.
std::string harmless_bytes(int64_t count) {
  std::string bytes(count, '\x3c');
  for (int64_t i = 0; i < count; i += 2) bytes[i] = static_cast<char>(subkey(0, i));
  return bytes;
}

// One device's own work, with nothing sent or received, after which its variables are put back.
class Rehearsal {
 public:
  Rehearsal(Arenas& arenas, const Lanes& lanes, const Itinerary& itinerary, int device, const Recordings& recordings)
      : arenas_(arenas), program_(*arenas.program()), lanes_(lanes), stream_(lanes.compute(device)) {
    for (size_t number = 0; number < recordings.size(); ++number) {
      if (itinerary.dispatches[number].device() != device) continue;
      steps_.emplace_back(&itinerary.dispatches[number], recordings[number].get());
    }
    while (!steps_.empty() && steps_.back().second == nullptr) steps_.pop_back();
  }

  // What the verdict depends on, beside the device.
  size_t identity() const {
    std::string lines;
    for (const auto& [dispatch, recording] : steps_) {
      for (int index : dispatch->instructions) {
        const Instruction& instruction = program_.instructions[index];
        if (const auto* launch = instruction.as<Launch>()) lines += launch->op->describe() + launch->kernel->name();
        for_each_span(instruction, [&](const Span& span, Access) { lines += text(" {}", span.bytes); });
      }
      lines += recording != nullptr ? "\n" : ";";
    }
    return std::hash<std::string>()(lines);
  }

  // Digests of the last result of every stretch, and of all that outlives the run.
  std::vector<size_t> play(bool replays) {
    std::map<int, std::string> before;
    for (const auto& [dispatch, recording] : steps_) {
      for (int index : dispatch->instructions) {
        for (const Span& span : written_by(index)) {
          if (is_persistent(span) && !before.contains(span.buffer)) before[span.buffer] = read(whole_of(span.buffer));
        }
      }
    }
    scrub();
    std::vector<size_t> digests;
    for (const auto& [dispatch, recording] : steps_) {
      enqueue(*dispatch, replays ? recording : nullptr);
      if (recording == nullptr) continue;
      for (Span span : written_by(dispatch->instructions.back())) {
        span.bytes = std::min(span.bytes, kSampleBytes);
        digests.push_back(std::hash<std::string>()(read(span)));
      }
    }
    for (const auto& [buffer, bytes] : before) {
      digests.push_back(std::hash<std::string>()(read(whole_of(buffer))));
      arenas_.upload(whole_of(buffer), bytes.data());
    }
    return digests;
  }

 private:
  bool is_persistent(const Span& span) const { return program_.buffers[span.buffer].persistent; }
  Span whole_of(int buffer) const { return {buffer, 0, program_.buffers[buffer].bytes}; }

  std::vector<Span> written_by(int index) const {
    std::vector<Span> spans;
    for_each_span(program_.instructions[index], [&](const Span& span, Access access) {
      if (access == Access::write && program_.buffers[span.buffer].tier == Tier::device) spans.push_back(span);
    });
    return spans;
  }

  std::string read(const Span& span) {
    stream_.synchronize();
    std::string bytes(span.bytes, '\0');
    arenas_.download(span, bytes.data());
    return bytes;
  }

  // Or work that a replay leaves out would find its results there from the launches before.
  void scrub() {
    const int device = steps_[0].first->device();
    Span rest;
    for (int index = 0; index < std::ssize(program_.buffers); ++index) {
      const Buffer& buffer = program_.buffers[index];
      if (buffer.device != device || buffer.tier != Tier::device || buffer.persistent || buffer.offset < 0) continue;
      const int64_t to_the_end = program_.arena(device, Tier::device) - buffer.offset;
      if (to_the_end > rest.bytes) rest = {index, 0, to_the_end};
    }
    if (rest.bytes > 0) fill(rest);
  }

  void fill(const Span& span) {
    const int64_t first = std::min(kBufferAlignment, span.bytes);
    stream_.synchronize();
    arenas_.upload({span.buffer, span.offset, first}, harmless_bytes(first).data());
    std::byte* start = arenas_.address(span);
    const int local = arenas_.local_number(program_.buffers[span.buffer].device);
    for (int64_t done = first; done < span.bytes; done *= 2)
      stream_.copy(start + done, local, start, local, std::min(done, span.bytes - done));
  }

  void enqueue(const Dispatch& dispatch, Recording* recording) {
    if (recording != nullptr) return recording->replay();
    for (int index : dispatch.instructions) {
      if (is_own_work(program_.instructions[index])) {
        lanes_.enqueue(program_.instructions[index], false);
        continue;
      }
      // Inputs that have memory of their own are still those of the last run.
      for (const Span& span : written_by(index)) {
        if (!is_persistent(span)) fill(span);
      }
    }
  }

  Arenas& arenas_;
  const Program& program_;
  const Lanes& lanes_;
  Stream& stream_;
  std::vector<std::pair<const Dispatch*, Recording*>> steps_;
};

bool replays_are_true(Rehearsal& rehearsal, const DeviceInfo& device) {
  const std::string key = text("{}; stretches {:x}", device.fingerprint, rehearsal.identity());
  std::string verdict = read_from_cache(kCacheKind, key);
  if (verdict != "same" && verdict != "differs") {
    const std::vector<size_t> launched = rehearsal.play(false);
    // Engines that do not repeat their own bits say nothing against a replay.
    verdict = rehearsal.play(true) == launched || rehearsal.play(false) != launched ? "same" : "differs";
    write_to_cache(kCacheKind, key, verdict);
  }
  return verdict == "same";
}

}  // namespace

bool makes_trials() {
  const char* setting = std::getenv("ORTRAIN_GPU_TRIALS");
  return setting == nullptr || std::string_view(setting) != "0";
}

void record_stretches(const Backend& backend, Arenas& arenas, const Lanes& lanes, const Itinerary& itinerary,
                      int device, Recordings& recordings) {
  const std::vector<Dispatch>& dispatches = itinerary.dispatches;
  const auto is_wanted = [&](const Dispatch& dispatch) { return dispatch.is_replayed && dispatch.device() == device; };
  if (std::ranges::none_of(dispatches, is_wanted)) return;
  const auto give_up = [&](const char* cause) {
    for (size_t number = 0; number < dispatches.size(); ++number) {
      if (is_wanted(dispatches[number])) recordings[number] = nullptr;
    }
    std::fputs(text("warning: {}: {}, so kernels are launched one by one, which is slower.\n",
                    backend.devices()[device].name, cause)
                   .c_str(),
               stderr);
  };
  for (size_t number = 0; number < dispatches.size(); ++number) {
    if (!is_wanted(dispatches[number])) continue;
    recordings[number] = lanes.compute(device).capture([&] {
      for (int index : dispatches[number].instructions) lanes.enqueue(arenas.program()->instructions[index], false);
    });
    if (!recordings[number]) return give_up("the step cannot be captured as graphs");
  }
  if (!makes_trials()) return;
  Rehearsal rehearsal(arenas, lanes, itinerary, device, recordings);
  if (!replays_are_true(rehearsal, backend.devices()[device])) give_up("graphs give other results than launches");
}

}  // namespace ortrain
