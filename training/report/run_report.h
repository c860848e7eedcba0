// Keeps metrics.csv, the TensorBoard events and report.html of a run's folder current.
#pragma once

#include <chrono>

#include "jobs/train.h"
#include "training/report/event_file.h"
#include "training/report/page.h"

namespace ortrain {

// A report that cannot be written is a warning, and never ends the run.
class RunReport {
 public:
  // `shown` is where the pictures come from.
  RunReport(Engine& engine, const RunFolder& folder, const RunStart& start, const Examples& shown,
            const TrainOptions& options);

  void step_ended(const StepRecord& step);
  void epoch_ended(const EpochRecord& epoch);
  void run_ended();

 private:
  // Spaces a chore out so that it takes no more than a fiftieth of the run.
  class Pace {
   public:
    explicit Pace(std::chrono::seconds least) : least_(least), due_(Clock::now() + least) {}
    void run(bool now, const std::function<void()>& chore);

   private:
    using Clock = std::chrono::steady_clock;
    Clock::duration least_;
    Clock::time_point due_;
  };

  void refresh(bool now);
  void draw_previews();
  void write_files();
  void write_events();

  Observer& observer_;
  const RunFolder& folder_;
  Previewer previewer_;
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
