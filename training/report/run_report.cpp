#include "training/report/run_report.h"

#include <utility>

#include "runtime/atomic_file.h"
#include "runtime/error.h"

namespace ortrain {
namespace {

// These can be made again from a checkpoint, so they need not wait for the disk.
void replace_file(const std::filesystem::path& path, const std::string& content) {
  AtomicFile file(path);
  file.append(content);
  file.commit(false);
}

std::string title_of(const std::filesystem::path& folder) {
  return (std::filesystem::absolute(folder) / "").lexically_normal().parent_path().filename().string();
}

}  // namespace

void RunReport::Pace::run(const std::function<void()>& chore) {
  const Clock::time_point begin = Clock::now();
  chore();
  due_ = Clock::now() + std::max(least_, 50 * (Clock::now() - begin));
}

RunReport::RunReport(Observer& observer, const RunFolder& folder, const RunStart& start, std::string loss,
                     std::optional<Previewer> previewer)
    : observer_(observer),
      folder_(folder),
      previewer_(std::move(previewer)),
      view_{.title = title_of(folder.path()), .loss = std::move(loss), .run = start, .step = start.steps_done},
      logged_epochs_(start.history.size()) {}

void RunReport::step_ended(const StepRecord& step) {
  view_.step = step.step;
  view_.step_losses.push_back({static_cast<double>(step.step), step.loss});
  refresh(false);
}

void RunReport::epoch_ended(const EpochRecord& epoch) {
  std::vector<EpochRecord>& history = view_.run.history;
  if (!history.empty() && history.back().epoch == epoch.epoch) history.pop_back();
  logged_epochs_ = std::min(logged_epochs_, history.size());
  history.push_back(epoch);
  refresh(false);
}

void RunReport::run_ended(bool finished) {
  view_.ended = true;
  if (finished) view_.run.total_steps = view_.step;
  refresh(true);
}

void RunReport::refresh(bool now) {
  if (folder_.holds_unwanted_run() || !(now || files_pace_.is_due())) return;
  try {
    files_pace_.run([&] { write_files(); });
  } catch (const Error& error) {
    if (!std::exchange(has_warned_, true)) observer_.warn(text("the run's report is out of date: {}", error.what()));
  }
}

void RunReport::draw_previews() {
  if (!previewer_) return;
  previews_pace_.run([&] { view_.previews = previewer_->draw(); });
  view_.previews_step = view_.step;
}

void RunReport::write_files() {
  replace_file(folder_.path() / kMetricsFile, metrics_csv(view_.run.history, view_.run.class_names));
  replace_file(folder_.path() / kReportFile, report_page(view_));
  write_events();
}

void RunReport::write_events() {
  if (!events_) events_.emplace(folder_.path() / kEventsFolder, view_.run.steps_done + 1);
  for (; logged_steps_ < view_.step_losses.size(); ++logged_steps_) {
    const auto [step, loss] = view_.step_losses[logged_steps_];
    events_->add_scalars(static_cast<int64_t>(step), {{"step_loss", loss}});
  }
  for (; logged_epochs_ < view_.run.history.size(); ++logged_epochs_) {
    const EpochRecord& epoch = view_.run.history[logged_epochs_];
    events_->add_scalars(epoch.step, measures_of(epoch, view_.run.class_names));
  }
  if (std::exchange(logged_previews_step_, view_.previews_step) != view_.previews_step && !view_.previews.empty()) {
    const Preview& preview = view_.previews.front();
    for (const auto& [title, png] : preview.panels)
      events_->add_image(view_.previews_step, "sample/" + title, png, preview.height, preview.width);
  }
  events_->flush();
}

}  // namespace ortrain
