#include "executor/feeder.h"

#include <algorithm>
#include <cstdlib>
#include <set>

#include "runtime/error.h"
#include "runtime/host.h"
#include "runtime/units.h"

namespace ortrain {
namespace {

constexpr int64_t kLeastTaskBytes = 16 * kKiB;
constexpr int64_t kLeastBandBytes = 256 * kKiB;
constexpr auto kLookInterval = std::chrono::microseconds(500);

struct ReadTask {
  const std::string* name;
  Region region;
  std::byte* data;
  int64_t band;  // Its place in its sample.
};

// Any rank's message may be the only one that the launcher lets out.
std::exception_ptr naming_rank(const std::exception_ptr& failure, int rank) {
  try {
    std::rethrow_exception(failure);
  } catch (const Error& error) {
    return std::make_exception_ptr(Error(text("rank {}: {}", rank, error.what())));
  } catch (...) {
    return failure;
  }
}

// A task for each sample, or for each band where there are too few samples to keep the threads evenly busy. The first
// bands come first, so that threads do not queue up behind the decoding of one file.
std::vector<ReadTask> tasks_of(const std::vector<Feeder::Wanted>& wanted, int64_t threads) {
  int64_t bytes = 0;
  for (const Feeder::Wanted& each : wanted) bytes += each.bytes;
  const int64_t band_bytes = threads == 1 ? bytes : std::max(kLeastBandBytes, bytes / (2 * threads));
  std::vector<ReadTask> tasks;
  for (const auto& [name, region, data, its_bytes] : wanted) {
    const int64_t element_bytes = its_bytes / element_count(region);
    const int64_t sample = region.empty() ? 1 : element_count(region) / region[0].size();
    for (const Region& samples : slabs_of(region, std::max(sample, kLeastTaskBytes / element_bytes))) {
      int64_t band = 0;
      for (const Region& slab : slabs_of(samples, band_bytes / element_bytes))
        tasks.push_back({&name, slab, data + offset_of(slab, region) * element_bytes, band++});
    }
  }
  std::ranges::stable_sort(tasks, {}, &ReadTask::band);
  return tasks;
}

std::string message_of(const std::exception_ptr& failure) {
  try {
    std::rethrow_exception(failure);
  } catch (const std::exception& error) {
    return error.what();
  }
}

}  // namespace

Feeder::Feeder(Backend& backend, const Arenas& arenas, const Lanes& lanes)
    : backend_(backend),
      arenas_(arenas),
      lanes_(lanes),
      readers_(backend.options().threads > 0 ? backend.options().threads : inspect_host().cores) {}

void Feeder::reset(const std::vector<InputFills>& inputs) {
  for (int device = 0; device < std::ssize(inputs); ++device) {
    if (!arenas_.is_own(device)) continue;
    Ring& ring = rings_[device];
    ring.device = device;
    ring.input = &inputs[device];
    if (!ring.caught_up) ring.caught_up = backend_.make_event(device, false);
    for (Slot& slot : ring.slots) {
      if (slot.bytes >= ring.input->slot_bytes) continue;
      slot = {};
      slot.memory = backend_.allocate_host(ring.input->slot_bytes);
      slot.bytes = ring.input->slot_bytes;
    }
  }
}

void Feeder::begin(const Feed& feed) {
  feed_ = &feed;
  has_failed_ = false;
  failure_ = nullptr;
  idle_time_ = {};
  idle_devices_ = 0;
  for (auto& [device, ring] : rings_) {
    ring.fills_before += ring.started;
    ring.started = ring.awaited = ring.fill = 0;
    ring.part = 0;
    if (ring.fill_count() > 0) start_fill(ring);
  }
}

void Feeder::start_fill(Ring& ring) {
  const std::vector<InputPart>& fill = ring.input->fills[ring.started];
  Slot& slot = ring.slot_of(ring.started++);
  if (has_failed_) return;
  for (const auto& [stream, copied] : slot.copied) {
    if (!copied->is_reached()) copied->synchronize();
  }
  std::vector<Wanted> wanted;
  for (const InputPart& part : fill) {
    wanted.push_back({arenas_.program()->instructions[part.instruction].as<ReadInput>()->name, part.region,
                      slot.memory.get() + part.slot_offset, part.target.bytes});
  }
  slot.tasks = post(wanted);
}

Feeder::Tasks Feeder::post(const std::vector<Wanted>& wanted) {
  Tasks tasks;
  for (ReadTask& task : tasks_of(wanted, ceil_div(readers_.size(), std::ssize(rings_)))) {
    tasks.push_back(readers_.post([this, task = std::move(task)] {
      try {
        if (!has_failed_) feed_->read(*task.name, task.region, task.data);
      } catch (...) {
        has_failed_ = true;
        throw;
      }
    }));
  }
  return tasks;
}

void Feeder::read(const Wanted& wanted, const Event& caught_up) {
  if (wanted.bytes == 0) return;
  Tasks tasks = post({wanted});
  await(tasks, caught_up);
}

void Feeder::count_idle_devices(int change) {
  const std::lock_guard lock(mutex_);
  const Clock::time_point now = Clock::now();
  if (idle_devices_ > 0) idle_time_ += now - idle_since_;
  idle_since_ = now;
  idle_devices_ += change;
}

void Feeder::report(const std::exception_ptr& failure) {
  const std::lock_guard lock(mutex_);
  if (!failure_) failure_ = failure;
  has_failed_ = true;
}

void Feeder::collect(Tasks& tasks) {
  for (std::future<void>& task : tasks) {
    try {
      task.get();
    } catch (...) {
      report(std::current_exception());
    }
  }
  tasks.clear();
}

void Feeder::await_fill(Ring& ring) {
  // The pool goes straight on to the next fill.
  if (ring.started < ring.fill_count()) start_fill(ring);
  Slot& slot = ring.slot_of(ring.awaited++);
  lanes_.compute(ring.device).record(*ring.caught_up);
  await(slot.tasks, *ring.caught_up);
}

void Feeder::await(Tasks& tasks, const Event& caught_up) {
  bool is_idle = false;
  try {
    for (const std::future<void>& task : tasks) {
      while (!is_idle) {
        is_idle = caught_up.is_reached();
        if (!is_idle && task.wait_for(kLookInterval) == std::future_status::ready) break;
      }
    }
  } catch (...) {
    collect(tasks);
    throw;
  }
  if (is_idle) count_idle_devices(1);
  collect(tasks);
  if (is_idle) count_idle_devices(-1);
}

void Feeder::await_first_fills() {
  for (auto& [device, ring] : rings_) {
    if (ring.fill_count() > 0) await_fill(ring);
  }
}

void Feeder::upload(int instruction) {
  const std::vector<Instruction>& instructions = arenas_.program()->instructions;
  Ring& ring = rings_.at(instructions[instruction].device);
  while (ring.fill < ring.fill_count() && ring.input->fills[ring.fill][ring.part].instruction == instruction) {
    if (ring.awaited == ring.fill) await_fill(ring);
    const std::vector<InputPart>& fill = ring.input->fills[ring.fill];
    const InputPart& part = fill[ring.part];
    Slot& slot = ring.slot_of(ring.fill);
    lanes_.at(instructions[instruction].stream())
        .copy(arenas_.address(part.target), arenas_.local_number(ring.device), slot.memory.get() + part.slot_offset,
              kHost, part.target.bytes);
    if (++ring.part < fill.size()) continue;
    std::set<int> streams;
    for (const InputPart& each : fill) streams.insert(instructions[each.instruction].stream());
    for (int stream : streams) {
      std::unique_ptr<Event>& copied = slot.copied[stream];
      if (!copied) copied = backend_.make_event(ring.device, false);
      lanes_.at(stream).record(*copied);
    }
    ++ring.fill;
    ring.part = 0;
  }
}

void Feeder::abandon() {
  has_failed_ = true;
  for (auto& [device, ring] : rings_) {
    for (Slot& slot : ring.slots) collect(slot.tasks);
  }
}

std::exception_ptr Feeder::finish() {
  if (has_failed_) abandon();
  // A rank's report is its idle time, and after a space its failure.
  const std::vector<std::string> reports = backend_.all_gather(
      text("{}{}", std::chrono::duration<double>(idle_time_).count(), failure_ ? " " + message_of(failure_) : ""));
  if (failure_ && reports.size() > 1) failure_ = naming_rank(failure_, backend_.rank());
  double longest = 0;
  for (size_t rank = 0; rank < reports.size(); ++rank) {
    const std::string& report = reports[rank];
    longest = std::max(longest, std::strtod(report.c_str(), nullptr));
    if (const size_t space = report.find(' '); space != std::string::npos && !failure_) {
      failure_ = std::make_exception_ptr(Error(text("rank {}: {}", rank, report.substr(space + 1))));
    }
  }
  seconds_waited_ += longest;
  return failure_;
}

}  // namespace ortrain
