// Reads a run's input on a pool of threads into rings of slots, and copies it from there to the devices.
#pragma once

#include <atomic>
#include <chrono>

#include "executor/lanes.h"
#include "executor/session.h"
#include "executor/workers.h"

namespace ortrain {

// The thread that issues a device's work waits for its input, so no stream ever waits for the feed. Several such
// threads may call at once, each for its own device.
class Feeder {
 public:
  Feeder(Backend& backend, const Arenas& arenas, const Lanes& lanes);

  // Follows the arenas to a new program. No run may be in flight, and `inputs` must stay.
  void reset(const std::vector<InputFills>& inputs);

  // Starts on a run's input. The feed must stay until finish() or abandon().
  void begin(const Feed& feed);
  // Waits for the first fill of every ring.
  void await_first_fills();
  // Enqueues the copies of a ReadInput. A device's must come in their order. After a failure, nothing more is read.
  void upload(int instruction);

  struct Wanted {
    const std::string& name;
    Region region;
    std::byte* data;
    int64_t bytes;
  };
  // Has the pool read into memory of the caller's, and waits. From `caught_up` on, the device counts as idle.
  void read(const Wanted& wanted, const Event& caught_up);

  bool has_failed() const { return has_failed_; }
  // Takes the failure of a loop's reading or writing as one of its own.
  void report(const std::exception_ptr& failure);
  // All processes call this together, once they have waited for every fill. Gives the failure of any of them.
  std::exception_ptr finish();
  // Leaves the rest of the input unread.
  void abandon();

  double seconds_waited() const { return seconds_waited_; }

 private:
  using Clock = std::chrono::steady_clock;
  using Tasks = std::vector<std::future<void>>;

  struct Slot {
    Memory memory;
    int64_t bytes = 0;
    Tasks tasks;
    std::map<int, std::unique_ptr<Event>> copied;  // By stream: reached when the slot has been emptied.
  };

  struct Ring {
    int device = 0;
    const InputFills* input = nullptr;
    std::array<Slot, kInputSlots> slots;
    std::unique_ptr<Event> caught_up;  // Reached when the device has nothing more to compute.
    int64_t fills_before = 0;          // In earlier runs.
    // In this run: the fills that have been started and waited for, and the next part to be copied.
    int64_t started = 0;
    int64_t awaited = 0;
    int64_t fill = 0;
    size_t part = 0;

    int64_t fill_count() const { return input != nullptr ? std::ssize(input->fills) : 0; }
    Slot& slot_of(int64_t number) { return slots[(fills_before + number) % kInputSlots]; }
  };

  void start_fill(Ring& ring);
  void await_fill(Ring& ring);
  Tasks post(const std::vector<Wanted>& wanted);
  void await(Tasks& tasks, const Event& caught_up);
  void collect(Tasks& tasks);
  void count_idle_devices(int change);

  Backend& backend_;
  const Arenas& arenas_;
  const Lanes& lanes_;
  std::map<int, Ring> rings_;  // By device.
  const Feed* feed_ = nullptr;
  std::atomic<bool> has_failed_ = false;

  std::mutex mutex_;  // For the failure and the idle time of the present run.
  std::exception_ptr failure_;
  int idle_devices_ = 0;
  Clock::time_point idle_since_;
  Clock::duration idle_time_{};
  double seconds_waited_ = 0;

  Workers readers_;
};

}  // namespace ortrain
