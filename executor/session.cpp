#include "executor/session.h"

#include <algorithm>
#include <deque>
#include <utility>

#include "executor/agreement.h"
#include "executor/issuer.h"
#include "runtime/error.h"

namespace ortrain {

class Session::State {
 public:
  State(Backend& backend, NamedTensors variables, SessionOptions options)
      : backend(backend),
        arenas(backend, std::move(variables), std::move(options.spill_directory)),
        issuer(backend, arenas) {}

  // A stream's failure leaves unknown what has run. The runs end on every stream before their feeds are let go.
  template <typename Action>
  auto on_streams(const Action& action) {
    try {
      return action();
    } catch (const std::exception& error) {
      issuer.drain();
      runs.clear();
      if (changes_variables) damage = error.what();
      throw;
    }
  }

  // After a failure no run is left in flight, so that the caller may let go of what their feeds use.
  void wait(int64_t number) {
    std::exception_ptr failure;
    while (!runs.empty() && (failure || runs.front().number <= number)) {
      on_streams([&] { std::ranges::for_each(runs.front().ends, &Event::synchronize); });
      if (!failure) failure = runs.front().write_failure;
      runs.pop_front();
    }
    if (failure) std::rethrow_exception(failure);
  }

  // `issue` gives the failure of the input, if any.
  template <typename Issue>
  int64_t begin_run(Feed feed, const Issue& issue) {
    IssuedRun& run = runs.emplace_back();
    run.number = started + 1;
    run.feed = std::move(feed);
    if (const std::exception_ptr unread = on_streams([&] { return issue(run); })) {
      runs.pop_back();
      std::rethrow_exception(unread);
    }
    return ++started;
  }

  void load(const Plan& plan) {
    if (plan.program.get() == arenas.program()) return;
    require_sound_variables();
    require_fit(plan);
    wait(started);
    if (backend.devices().back().rank > 0) require_agreement(backend, "the plan", communication_of(*plan.program));
    arenas.load(plan.program);
    issuer.follow_new_program();
    changes_variables = first_variable_write(*plan.program) < std::ssize(plan.program->instructions);
  }

  void require_sound_variables() const {
    if (!damage.empty()) fail("the weights cannot be trusted after this failure: {}", damage);
  }

  Backend& backend;
  // In this order, the issuer drains its streams before the feeds and the memory go.
  Arenas arenas;
  std::deque<IssuedRun> runs;
  Issuer issuer;
  int64_t started = 0;
  bool changes_variables = false;
  std::string damage;  // The failure that may have spoilt them.
  bool times_next_run = false;
  Timeline timeline;
};

Session::Session(Backend& backend, NamedTensors variables, SessionOptions options)
    : state_(std::make_unique<State>(backend, std::move(variables), std::move(options))) {}

Session::~Session() = default;

int64_t Session::start(const Plan& plan, Feed feed) {
  if (std::exchange(state_->times_next_run, false)) {
    state_->timeline = {plan.program, run_timed(plan, feed)};
    return state_->started;
  }
  state_->load(plan);
  Issuer& issuer = state_->issuer;
  if (issuer.is_ready_to_capture()) {
    wait_for_all();
    state_->on_streams([&] { issuer.capture(); });
  }
  wait(state_->started - 1);
  return state_->begin_run(std::move(feed), [&](IssuedRun& run) { return issuer.issue(run); });
}

void Session::wait(int64_t run) { state_->wait(run); }

void Session::wait_for_all() { state_->wait(state_->started); }

double Session::seconds_waited_for_input() const { return state_->issuer.seconds_waited_for_input(); }

NamedTensors Session::run(const Plan& plan, const NamedTensors& inputs) {
  for (const ProgramPort& port : plan.program->inputs) {
    const auto found = inputs.find(port.name);
    if (found != inputs.end() && found->second.type() != port.type) {
      fail("the input '{}' is {}, but the plan is for {}", port.name, to_string(found->second.shape()),
           to_string(port.type.shape));
    }
  }
  NamedTensors outputs;
  for (const ProgramPort& port : plan.program->outputs) outputs[port.name] = Tensor(port.type.shape, port.type.dtype);
  const auto read = [&](const std::string& name, const Region& region, void* elements) {
    if (!inputs.contains(name)) fail("the input '{}' was not given", name);
    const Tensor& tensor = inputs.at(name);
    copy_box(region, tensor.data(), whole(tensor.shape()), elements, region, size_of(tensor.dtype()));
  };
  const auto write = [&](const std::string& name, const Region& region, const void* elements) {
    Tensor& tensor = outputs.at(name);
    copy_box(region, elements, region, tensor.data(), whole(tensor.shape()), size_of(tensor.dtype()));
  };
  wait(start(plan, {read, write}));
  return outputs;
}

std::vector<Timing> Session::run_timed(const Plan& plan, const Feed& feed) {
  state_->load(plan);
  wait_for_all();
  std::vector<Timing> timings;
  wait(state_->begin_run(feed, [&](IssuedRun& run) { return state_->issuer.run_timed(run, timings); }));
  return timings;
}

void Session::time_next_run() { state_->times_next_run = true; }

const Timeline& Session::timeline() const { return state_->timeline; }

std::vector<std::string> Session::variable_names() const { return state_->arenas.variable_names(); }

Tensor Session::variable(const std::string& name) {
  wait_for_all();
  state_->require_sound_variables();
  return state_->arenas.variable(name);
}

void Session::set_variable(const std::string& name, Tensor value) {
  wait_for_all();
  state_->arenas.set_variable(name, std::move(value));
  state_->issuer.follow_new_variables();
}

}  // namespace ortrain
