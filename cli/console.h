// What the command says while it works.
#pragma once

#include <chrono>
#include <iosfwd>

#include "training/report/observer.h"

namespace ortrain {

struct Streams {
  std::ostream& out;
  std::ostream& err;
  bool is_terminal = false;
};

// Results and a line an epoch go to the standard output; notes, warnings and the progress bar to the standard error.
class Console : public Observer {
 public:
  Console(Streams streams, bool json) : streams_(streams), json_(json) {}
  ~Console() override { clear_bar(); }
  Console(const Console&) = delete;
  Console& operator=(const Console&) = delete;

  // For people. With --json it goes to the standard error.
  void say(const std::string& line);
  void print_json(const std::string& json);
  // Whether all that went to the standard output has arrived.
  bool has_been_heard() const;

  void work_begins() override;
  void steps_back() override { muted_ = true; }
  void expect_steps(int64_t total) override { total_steps_ = total; }
  void note(const std::string& message) override;
  void warn(const std::string& message) override;
  void progress(const std::string& activity, int64_t done, int64_t total) override;
  void run_started(const RunStart& start) override;
  void step_ended(const StepRecord& step) override;
  void epoch_ended(const EpochRecord& epoch) override;
  bool wants_stop() override;

 private:
  using Clock = std::chrono::steady_clock;

  void write(std::ostream& stream, const std::string& line);
  void draw_bar(int64_t done, int64_t total, const std::string& caption);
  void clear_bar();

  Streams streams_;
  bool json_;
  bool muted_ = false;
  bool bar_is_shown_ = false;
  Clock::time_point last_drawn_;
  Clock::time_point last_line_ = Clock::now();
  int64_t total_steps_ = 0;
  int64_t total_epochs_ = 0;
  double recent_step_seconds_ = 0;
};

}  // namespace ortrain
