#include "api/listener.h"

#include "training/report/measures.h"

namespace ortrain {

api::Metrics metrics_of(const EpochRecord& epoch, const std::vector<std::string>& class_names) {
  api::Metrics metrics = {{"epoch", epoch.epoch}, {"step", epoch.step}};
  for (const auto& [name, value] : measures_of(epoch, class_names)) metrics[name] = value;
  return metrics;
}

void Listener::step_ended(const StepRecord& step) {
  tell(call.callbacks.on_step, api::Metrics{{"step", step.step},
                                            {"epoch", step.epoch},
                                            {"loss", step.loss},
                                            {"learning_rate", step.learning_rate},
                                            {"seconds", step.seconds}});
}

void Listener::epoch_ended(const EpochRecord& epoch) {
  tell(call.callbacks.on_epoch, metrics_of(epoch, call.class_names));
}

bool Listener::wants_stop() {
  bool stops = false;
  tell(std::function<void()>([&stops, ask = call.callbacks.should_stop] { stops = ask && ask(); }));
  return stops || call.thrown;
}

}  // namespace ortrain
