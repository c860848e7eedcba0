// Runs plans on devices, and keeps the variables between runs.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>

#include "compiler/program/timeline.h"
#include "compiler/search/plan.h"

namespace ortrain {

// How a run meets its inputs and outputs. Both functions are called from several threads at once, with packed elements
// of the value's type.
struct Feed {
  // A pool of threads asks for a sample or a band at a time, while the run before computes. A region may be asked for
  // more than once, and only those that this process's devices need are. What it throws comes out of Session::start()
  // in every process, and no variable has then changed: earlier runs end as usual, and later ones may follow.
  std::function<void(const std::string& input, const Region& region, void* elements)> read;
  // Each element is delivered once, in no particular order. Among several processes the first gets every output, and
  // the others get those of up to 64 KiB, such as the loss. What it throws comes out of Session::wait().
  std::function<void(const std::string& output, const Region& region, const void* elements)> write;
  // Called during start() as a plan that runs in tiles gets on, by one thread at a time. What it throws, and what
  // writing a tile throws, is as a failure to read.
  std::function<void(int64_t done, int64_t total)> progress;
};

struct SessionOptions {
  std::filesystem::path spill_directory;  // By default $TMPDIR, else /var/tmp.
};

class Session {
 public:
  // A variable of a graph that is not among `variables` starts as zeros.
  Session(Backend& backend, NamedTensors variables, SessionOptions options = {});
  ~Session();
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;

  // Enqueues one run behind the earlier ones and gives its number. Different plans may take turns; they share
  // variables by name. The feed is kept until the run has ended. Blocks until the input has been read, while two runs
  // are in flight, and for all of a run in tiles.
  int64_t start(const Plan& plan, Feed feed);
  void wait(int64_t run);
  void wait_for_all();
  // For how long a device has stood idle because its input was not ready: of each run the longest wait, summed.
  double seconds_waited_for_input() const;

  // One whole run on tensors in memory, giving the outputs by name.
  NamedTensors run(const Plan& plan, const NamedTensors& inputs);
  // One run with every instruction timed.
  std::vector<Timing> run_timed(const Plan& plan, const Feed& feed);

  // Makes the next start() such a run, and keeps the result.
  void time_next_run();
  const Timeline& timeline() const;

  // These wait for all runs. Among several processes, all must make the same calls. Once a device or a spill file has
  // failed in a run that changes variables, they cannot be trusted, and variable() throws.
  std::vector<std::string> variable_names() const;
  Tensor variable(const std::string& name);
  void set_variable(const std::string& name, Tensor value);

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace ortrain
