// From a recipe to its result. The command line, the C++ library and Python all come this way.
#pragma once

#include "jobs/demands.h"
#include "jobs/open_data.h"
#include "training/report/measures.h"

namespace ortrain {

struct Answer {
  std::string json;
  std::vector<std::string> lines;  // The same for people.
  std::vector<Measure> measures;   // Its numbers, for callers of the library.
  bool is_the_result = false;      // The work has left nothing else.
  bool interrupted = false;        // It was asked to stop, and has saved.
};

// Work that has opened its data, checked where it will write and compiled its programs, and has touched no output.
class Job {
 public:
  virtual ~Job() = default;

  // The peak resident memory of the whole command.
  virtual int64_t memory() const = 0;
  virtual Answer run() = 0;

  const Demands& demands() const { return demands_; }

 protected:
  Demands demands_;
};

class Destination;

// What a caller of the library hands over in place of paths.
struct Handover {
  std::optional<HandedData> data;
  std::optional<HandedData> validation;
  data::ImageSet items;                // To predict.
  Destination* destination = nullptr;  // For those predictions.
};

// What was typed, laid over its --config file, laid over the run that it resumes.
Recipe resolve(Command command, Settings typed);

// On a model that is open already, for `train`, `eval`, `infer` and `optimize`.
std::unique_ptr<Job> prepare(const Recipe& recipe, Engine& engine, Handover handover = {});

// Runs the job or, for a dry run, tells its memory.
Answer perform(const Recipe& recipe, Job& job);
// Any command, from opening its model to its answer.
Answer perform(const Recipe& recipe, Observer& observer);

}  // namespace ortrain
