#include "executor/issuer.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace ortrain {
namespace {

std::vector<int> own_devices(const Backend& backend) {
  std::vector<int> own;
  for (int device = 0; device < std::ssize(backend.devices()); ++device) {
    if (backend.devices()[device].rank == backend.rank()) own.push_back(device);
  }
  return own;
}

}  // namespace

Issuer::Issuer(Backend& backend, Arenas& arenas)
    : backend_(backend),
      arenas_(arenas),
      own_devices_(own_devices(backend)),
      lanes_(backend, arenas),
      feeder_(backend, arenas, lanes_),
      issued_(backend.devices().size()),
      threads_(static_cast<int>(own_devices_.size())) {}

void Issuer::follow_new_program() {
  is_fresh_ = true;
  is_captured_ = !backend_.devices()[own_devices_[0]].replays;
  itinerary_ = make_itinerary(*arenas_.program());
  recordings_ = Recordings(itinerary_.dispatches.size());
  lanes_.open(itinerary_);
  feeder_.reset(itinerary_.inputs);
  tile_count_ = 0;
  for (const Instruction& instruction : arenas_.program()->instructions) {
    const auto* loop = instruction.as<Loop>();
    if (loop == nullptr || !arenas_.is_own(instruction.device)) continue;
    loop_runners_.try_emplace(instruction.device, backend_, arenas_, feeder_, instruction.device);
    tile_count_ += cell_count(loop->tiles->counts());
  }
  const auto event_if = [&](bool wanted, int device) {
    return wanted && arenas_.is_own(device) ? backend_.make_event(device, false) : nullptr;
  };
  for (Turn& turn : turns_) {
    turn = {};
    for (const Dispatch& each : itinerary_.dispatches) turn.done.push_back(event_if(each.is_awaited, each.device()));
    for (int stream : itinerary_.ending_streams) turn.ends.push_back(event_if(true, stream / kLaneCount));
  }
}

void Issuer::capture() {
  is_captured_ = true;
  for (int device : own_devices_) record_stretches(backend_, arenas_, lanes_, itinerary_, device, recordings_);
}

void Issuer::mark(int instruction, int side) {
  if (marks_.empty()) return;
  const Instruction& timed = arenas_.program()->instructions[instruction];
  std::unique_ptr<Event>& event = marks_[2 * instruction + side] = backend_.make_event(timed.device, true);
  lanes_.at(timed.stream()).record(*event);
}

void Issuer::enqueue_outputs(const Dispatch& dispatch, IssuedRun& run) {
  // What was computed from unread input is not worth handing over.
  if (!run.feed.write || feeder_.has_failed()) return;
  lanes_.at(dispatch.stream).call([this, &dispatch, &run] {
    for (int index : dispatch.instructions) {
      if (run.has_write_failure.test()) return;
      const WriteOutput& output = *arenas_.program()->instructions[index].as<WriteOutput>();
      try {
        run.feed.write(output.name, output.region, arenas_.address(output.source));
      } catch (...) {
        if (!run.has_write_failure.test_and_set()) run.write_failure = std::current_exception();
      }
    }
  });
}

void Issuer::enqueue(int number, IssuedRun& run) {
  if (recordings_[number] && !is_fresh_ && marks_.empty()) return recordings_[number]->replay();
  const Dispatch& dispatch = itinerary_.dispatches[number];
  for (int index : dispatch.instructions) {
    const Instruction& instruction = arenas_.program()->instructions[index];
    mark(index, 0);
    if (instruction.as<ReadInput>() != nullptr) {
      feeder_.upload(index);
    } else if (instruction.as<WriteOutput>() == nullptr) {
      lanes_.enqueue(instruction, is_fresh_);
    } else if (index == dispatch.instructions.back()) {
      enqueue_outputs(dispatch, run);
    }
    mark(index, 1);
  }
}

// A loop keeps its thread until it ends, so each gets one.
void Issuer::run_loops(const std::vector<int>& dispatches, IssuedRun& run) {
  const auto run_one = [&](int number) {
    const int index = itinerary_.dispatches[number].instructions[0];
    const Instruction& instruction = arenas_.program()->instructions[index];
    mark(index, 0);
    loop_runners_.at(instruction.device)
        .run(*instruction.as<Loop>(), lanes_.compute(instruction.device), run.feed, [&] {
          const std::lock_guard lock(progress_mutex_);
          if (run.feed.progress) run.feed.progress(++tiles_done_, tile_count_);
        });
    mark(index, 1);
  };
  if (dispatches.size() == 1) return run_one(dispatches[0]);
  std::vector<std::future<void>> threads;
  for (int number : dispatches) threads.push_back(threads_.post([&run_one, number] { run_one(number); }));
  for (const std::future<void>& thread : threads) thread.wait();
  for (std::future<void>& thread : threads) thread.get();
}

int Issuer::issued_together(int64_t first) const {
  const std::vector<Dispatch>& dispatches = itinerary_.dispatches;
  const Program& program = *arenas_.program();
  const auto is_loop = [&](int64_t number) {
    return number < std::ssize(dispatches) &&
           program.instructions[dispatches[number].instructions[0]].as<Loop>() != nullptr;
  };
  if (!is_loop(first)) return program.issued_together(dispatches[first].instructions[0]);
  int count = 1;
  while (is_loop(first + count) && dispatches[first + count].device() > dispatches[first + count - 1].device()) ++count;
  return count;
}

// One dispatch, those of a collective or the loops of one pass, as far as they are of the device.
void Issuer::issue_group(int first, int device, IssuedRun& run) {
  const std::vector<Dispatch>& dispatches = itinerary_.dispatches;
  std::vector<int> own;
  for (int number = first; number < first + issued_together(first); ++number) {
    const int its = dispatches[number].device();
    if (device == kAllDevices ? arenas_.is_own(its) : its == device) own.push_back(number);
  }
  if (own.empty()) return;
  for (int number : own) {
    Stream& stream = lanes_.at(dispatches[number].stream);
    for (int other : dispatches[number].waits_for_previous_run) stream.wait(*turns_[1 - turn_].done[other]);
    for (int other : dispatches[number].waits) {
      const std::atomic<int>& issued = issued_[dispatches[other].device()];
      for (int seen = issued; device != kAllDevices && seen <= other; seen = issued) issued.wait(seen);
      stream.wait(*turns_[turn_].done[other]);
    }
  }
  if (const int leader = dispatches[first].instructions[0]; arenas_.program()->instructions[leader].collective()) {
    std::vector<int> members;
    for (int number : own) members.push_back(dispatches[number].instructions[0]);
    for (int member : members) mark(member, 0);
    lanes_.enqueue_collective(leader, members);
    for (int member : members) mark(member, 1);
  } else if (arenas_.program()->instructions[leader].as<Loop>() != nullptr) {
    run_loops(own, run);
  } else {
    enqueue(first, run);
  }
  for (int number : own) {
    if (dispatches[number].is_awaited) lanes_.at(dispatches[number].stream).record(*turns_[turn_].done[number]);
  }
}

void Issuer::issue_in_threads(Range dispatches, IssuedRun& run) {
  for (int device : own_devices_) issued_[device] = static_cast<int>(dispatches.begin);
  std::vector<std::future<void>> threads;
  for (int device : own_devices_) {
    threads.push_back(threads_.post([this, device, dispatches, &run] {
      // A thread goes on after a failure, or the others' collectives would wait for it.
      std::exception_ptr failure;
      for (auto first = static_cast<int>(dispatches.begin); first < dispatches.end;) {
        try {
          issue_group(first, device, run);
        } catch (...) {
          if (!failure) failure = std::current_exception();
        }
        issued_[device] = first += issued_together(first);
        issued_[device].notify_all();
      }
      if (failure) std::rethrow_exception(failure);
    }));
  }
  for (const std::future<void>& thread : threads) thread.wait();
  for (std::future<void>& thread : threads) thread.get();
}

void Issuer::issue_range(Range dispatches, IssuedRun& run) {
  if (dispatches.empty()) return;
  const bool is_warm = !is_fresh_ && marks_.empty() && backend_.devices()[own_devices_[0]].replays;
  if (is_warm && own_devices_.size() > 1) return issue_in_threads(dispatches, run);
  // Other processes count on this one's collectives until they hear of its failure.
  const bool is_alone = own_devices_.size() == backend_.devices().size();
  for (auto first = static_cast<int>(dispatches.begin); first < dispatches.end; first += issued_together(first)) {
    if (is_alone && feeder_.has_failed()) return;
    issue_group(first, kAllDevices, run);
  }
}

std::exception_ptr Issuer::issue_whole(IssuedRun& run) {
  feeder_.begin(run.feed);
  tiles_done_ = 0;
  if (itinerary_.commit == 0) feeder_.await_first_fills();
  issue_range({0, itinerary_.commit}, run);
  if (std::exception_ptr unread = feeder_.finish()) {
    if (itinerary_.commit > 0) lanes_.settle();
    return unread;
  }
  issue_range({itinerary_.commit, std::ssize(itinerary_.dispatches)}, run);
  for (size_t i = 0; i < itinerary_.ending_streams.size(); ++i) {
    Event* end = turns_[turn_].ends[i].get();
    if (end == nullptr) continue;
    lanes_.at(itinerary_.ending_streams[i]).record(*end);
    run.ends.push_back(end);
  }
  is_fresh_ = false;
  turn_ = 1 - turn_;
  return nullptr;
}

std::exception_ptr Issuer::issue(IssuedRun& run) {
  try {
    return issue_whole(run);
  } catch (...) {
    feeder_.abandon();
    marks_.clear();
    throw;
  }
}

std::exception_ptr Issuer::run_timed(IssuedRun& run, std::vector<Timing>& timings) {
  const Program& program = *arenas_.program();
  // Times can only be compared within a device. They count from its first instruction, not from the wait for input.
  Events origins(program.devices.size());
  for (int stream = 0; stream < program.stream_count(); ++stream) {
    std::unique_ptr<Event>& origin = origins[stream / kLaneCount];
    if (lanes_.has(stream) && origin) lanes_.at(stream).wait(*origin);
    if (!lanes_.has(stream) || origin) continue;
    origin = backend_.make_event(stream / kLaneCount, true);
    lanes_.at(stream).record(*origin);
  }
  marks_.resize(2 * program.instructions.size());
  std::exception_ptr unread = issue(run);
  const Events marks = std::exchange(marks_, {});
  lanes_.settle();
  if (unread) return unread;

  timings.assign(program.instructions.size(), {});
  double start = HUGE_VAL;
  for (size_t index = 0; index < timings.size(); ++index) {
    if (!marks[2 * index]) continue;
    const Event& origin = *origins[program.instructions[index].device];
    timings[index] = {marks[2 * index]->seconds_since(origin), marks[2 * index + 1]->seconds_since(origin)};
    start = std::min(start, timings[index].begin);
  }
  for (size_t index = 0; index < timings.size(); ++index) {
    if (marks[2 * index]) timings[index] = {timings[index].begin - start, timings[index].end - start};
  }
  return nullptr;
}

}  // namespace ortrain
