#include "cli/console.h"

#include <algorithm>
#include <cmath>
#include <ostream>

#include "cli/stop_signal.h"
#include "runtime/error.h"
#include "runtime/units.h"
#include "training/report/measures.h"

namespace ortrain {
namespace {

constexpr auto kRedrawInterval = std::chrono::milliseconds(100);
// A log of a long epoch still shows that the run is alive.
constexpr auto kLongestSilence = std::chrono::seconds(60);

}  // namespace

void Console::write(std::ostream& stream, const std::string& line) {
  if (muted_) return;
  clear_bar();
  // Names come from users' files, and must not steer the terminal.
  std::string plain = line;
  std::ranges::replace_if(
      plain, [](unsigned char letter) { return letter < ' ' && letter != '\n' && letter != '\t'; }, '?');
  // In one write: mpirun holds back an unfinished line, and puts it before whatever comes next on either stream.
  stream << plain + '\n' << std::flush;
  last_line_ = Clock::now();
}

void Console::say(const std::string& line) { write(json_ ? streams_.err : streams_.out, line); }
void Console::print_json(const std::string& json) { write(streams_.out, json); }
void Console::note(const std::string& message) { write(streams_.err, "note: " + message); }
void Console::warn(const std::string& message) { write(streams_.err, "warning: " + message); }
void Console::work_begins() { catch_stop_signals(); }
bool Console::has_been_heard() const { return streams_.out.good(); }
bool Console::wants_stop() { return stop_signal() != 0; }

void Console::clear_bar() {
  if (bar_is_shown_) streams_.err << "\r\x1b[K" << std::flush;
  bar_is_shown_ = false;
}

void Console::draw_bar(int64_t done, int64_t total, const std::string& caption) {
  constexpr int64_t kWidth = 16;
  const Clock::time_point now = Clock::now();
  if (!streams_.is_terminal && now - last_line_ >= kLongestSilence)
    write(streams_.err, text("{}/{} {}", done, total, caption));
  if (!streams_.is_terminal || muted_ || (bar_is_shown_ && now - last_drawn_ < kRedrawInterval)) return;
  const int64_t filled = kWidth * done / std::max<int64_t>(total, 1);
  streams_.err << text("\r[{}{}] {}/{} {}\x1b[K", std::string(filled, '#'), std::string(kWidth - filled, '.'), done,
                       total, caption)
               << std::flush;
  bar_is_shown_ = true;
  last_drawn_ = now;
}

void Console::progress(const std::string& activity, int64_t done, int64_t total) { draw_bar(done, total, activity); }

void Console::run_started(const RunStart& start) {
  total_steps_ = start.total_steps;
  total_epochs_ = start.total_epochs;
  say(text("training on {} samples{} in batches of {}: {} steps, {} an epoch", start.training_samples,
           start.validation_samples > 0 ? text(" (and validating on {})", start.validation_samples) : "", start.batch,
           start.total_steps, start.steps_per_epoch));
  say(text("{} on {}", name_of(start.precision), format_devices(start.plan)));
}

void Console::step_ended(const StepRecord& step) {
  recent_step_seconds_ = recent_step_seconds_ == 0 ? step.seconds : std::lerp(recent_step_seconds_, step.seconds, 0.1);
  draw_bar(step.step, total_steps_,
           text("loss {:.4g}, {:.1f} images/s, {} left", step.loss, step.samples / recent_step_seconds_,
                format_duration((total_steps_ - step.step) * recent_step_seconds_)));
}

void Console::epoch_ended(const EpochRecord& epoch) {
  // On a terminal the bar tells as much as a short epoch's line would.
  if (streams_.is_terminal && !epoch.validation && epoch.epoch < total_epochs_ &&
      Clock::now() - last_line_ < std::chrono::seconds(2))
    return;
  std::string line = text("epoch {}/{}: {}, {:.1f} images/s", epoch.epoch, total_epochs_, format_scores(epoch.training),
                          epoch.training.samples / epoch.seconds);
  if (epoch.validation)
    line += text(" | validation: {}{}", format_scores(*epoch.validation), epoch.best ? " (best)" : "");
  say(line);
}

}  // namespace ortrain
