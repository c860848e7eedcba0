// Passes what the library reports on to the callbacks of the public interface.
#pragma once

#include <exception>

#include "ortrain/ortrain.h"
#include "training/report/observer.h"

namespace ortrain {

// What a callback throws is held and counts as a request to stop, so that training still ends with a checkpoint.
class Listener final : public Observer {
 public:
  struct Call {
    api::Callbacks callbacks;
    std::vector<std::string> class_names;
    std::vector<api::Metrics> history;
    std::exception_ptr thrown;
  };

  // The public call under way. A callback may make another, and so each puts back the one that it found.
  Call call;

  void note(const std::string& message) override { tell(call.callbacks.on_message, message, false); }
  void warn(const std::string& message) override { tell(call.callbacks.on_message, message, true); }
  void run_started(const RunStart& start) override;
  void step_ended(const StepRecord& step) override;
  void epoch_ended(const EpochRecord& epoch) override;
  bool looks_at_steps() const override { return call.callbacks.on_step != nullptr; }
  bool looks_at_epochs() const override { return call.callbacks.on_epoch != nullptr; }
  bool wants_stop() override;

 private:
  void record(const EpochRecord& epoch);

  template <typename Callback, typename... Arguments>
  void tell(const Callback& callback, const Arguments&... arguments) {
    try {
      if (callback && !call.thrown) callback(arguments...);
    } catch (...) {
      call.thrown = std::current_exception();
    }
  }
};

}  // namespace ortrain
