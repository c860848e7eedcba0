// Puts a program's instructions on the devices' streams.
#pragma once

#include "executor/feeder.h"
#include "executor/loop_runner.h"
#include "executor/replays.h"

namespace ortrain {

// A run whose work has been enqueued. It must stay where it is until its ends have been reached.
struct IssuedRun {
  int64_t number = 0;
  Feed feed;
  std::vector<Event*> ends;
  // Nothing more is handed to the feed once its write has thrown.
  std::atomic_flag has_write_failure;
  std::exception_ptr write_failure;
};

// One thread issues a program's first run for all devices, in the program's order. That loads every kernel and connects
// the collectives, either of which could deadlock with another thread's collective. From then on stretches are
// replayed, and each GPU has a thread of its own.
class Issuer {
 public:
  Issuer(Backend& backend, Arenas& arenas);
  ~Issuer() { drain(); }
  Issuer(const Issuer&) = delete;
  Issuer& operator=(const Issuer&) = delete;

  // No run may be in flight during these four.
  void follow_new_program();
  void follow_new_variables() { is_fresh_ = true; }
  void capture();
  // Does one run to its end, unless the input fails. Instructions of other processes get no time.
  std::exception_ptr run_timed(IssuedRun& run, std::vector<Timing>& timings);

  bool is_ready_to_capture() const { return !is_fresh_ && !is_captured_; }
  // Enqueues one run while at most one other is in flight. If any process fails to read its input, gives that failure:
  // no variable has then changed, and nothing of the run is in flight.
  std::exception_ptr issue(IssuedRun& run);
  void drain() const { lanes_.drain(); }
  double seconds_waited_for_input() const { return feeder_.seconds_waited(); }

 private:
  using Events = std::vector<std::unique_ptr<Event>>;
  static constexpr int kAllDevices = -1;

  std::exception_ptr issue_whole(IssuedRun& run);
  void issue_range(Range dispatches, IssuedRun& run);
  void issue_in_threads(Range dispatches, IssuedRun& run);
  int issued_together(int64_t dispatch) const;
  void issue_group(int first, int device, IssuedRun& run);
  void enqueue(int dispatch, IssuedRun& run);
  void run_loops(const std::vector<int>& dispatches, IssuedRun& run);
  void enqueue_outputs(const Dispatch& dispatch, IssuedRun& run);
  void mark(int instruction, int side);

  Backend& backend_;
  Arenas& arenas_;
  Itinerary itinerary_;
  std::vector<int> own_devices_;
  Lanes lanes_;
  Feeder feeder_;
  Recordings recordings_;
  std::map<int, LoopRunner> loop_runners_;  // By device.
  std::mutex progress_mutex_;
  int64_t tiles_done_ = 0;  // In the present run, of this process's.
  int64_t tile_count_ = 0;

  // Runs take turns with two sets of events, so that a wait for the run before never meets a newer record.
  struct Turn {
    Events done;  // By dispatch; null where nothing waits.
    Events ends;
  };
  std::array<Turn, 2> turns_;
  int turn_ = 0;
  Events marks_;  // Of a timed run: before and after each instruction.
  bool is_fresh_ = true;
  bool is_captured_ = false;

  // By device, the first dispatch that its thread has yet to issue: an event must be recorded before it is waited for.
  std::vector<std::atomic<int>> issued_;
  Workers threads_;
};

}  // namespace ortrain
