#include "api/listener.h"

#include "training/report/measures.h"

namespace ortrain {

// An epoch that was cut short comes again when its run is resumed.
void Listener::record(const EpochRecord& epoch) {
  if (!call.history.empty() && call.history.back().at("epoch") == epoch.epoch) call.history.pop_back();
  call.history.push_back({{"epoch", epoch.epoch}, {"step", epoch.step}});
  for (const auto& [name, value] : measures_of(epoch, call.class_names)) call.history.back()[name] = value;
}

void Listener::run_started(const RunStart& start) {
  call.class_names = start.class_names;
  for (const EpochRecord& epoch : start.history) record(epoch);
}

void Listener::step_ended(const StepRecord& step) {
  tell(call.callbacks.on_step, api::Metrics{{"step", step.step},
                                            {"epoch", step.epoch},
                                            {"loss", step.loss},
                                            {"learning_rate", step.learning_rate},
                                            {"seconds", step.seconds}});
}

void Listener::epoch_ended(const EpochRecord& epoch) {
  record(epoch);
  tell(call.callbacks.on_epoch, api::Metrics(call.history.back()));
}

bool Listener::wants_stop() {
  bool stops = false;
  tell(std::function<void()>([&stops, ask = call.callbacks.should_stop] { stops = ask && ask(); }));
  return stops || call.thrown;
}

}  // namespace ortrain
