// Keeps metrics.csv, the TensorBoard events and report.html of a run's folder current.
#pragma once

#include <chrono>

#include "training/report/event_file.h"
#include "training/report/page.h"
#include "training/run/run_folder.h"

namespace ortrain {

// A report that cannot be written is a warning, and never ends the run.
class RunReport {
 public:
  RunReport(Observer& observer, const RunFolder& folder, const RunStart& start, std::string loss,
            std::optional<Previewer> previewer);

  void step_ended(const StepRecord& step);
  void epoch_ended(const EpochRecord& epoch);
  void run_ended(bool finished);
  // Pictures run the model, so the caller draws them between steps.
  bool wants_previews() const { return previewer_ && !folder_.holds_unwanted_run() && previews_pace_.is_due(); }
  void draw_previews();

 private:
  // Spaces a chore out so that it takes no more than a fiftieth of the run.
  class Pace {
   public:
    explicit Pace(std::chrono::seconds least) : least_(least), due_(Clock::now() + least) {}
    bool is_due() const { return Clock::now() >= due_; }
    void run(const std::function<void()>& chore);

   private:
    using Clock = std::chrono::steady_clock;
    Clock::duration least_;
    Clock::time_point due_;
  };

  void refresh(bool now);
  void write_files();
  void write_events();

  Observer& observer_;
  const RunFolder& folder_;
  std::optional<Previewer> previewer_;
  RunView view_;
  std::optional<EventFile> events_;
  // How much of the view the event file has.
  size_t logged_steps_ = 0;
  size_t logged_epochs_ = 0;
  int64_t logged_previews_step_ = 0;
  Pace files_pace_{std::chrono::seconds(2)};
  Pace previews_pace_{std::chrono::seconds(20)};
  bool has_warned_ = false;
};

}  // namespace ortrain
