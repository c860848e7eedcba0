// report.html: one page that needs no other file, no script and no network.
#pragma once

#include "training/report/chart.h"
#include "training/report/observer.h"
#include "training/report/previews.h"

namespace ortrain {

// All that the page shows.
struct RunView {
  std::string title;
  std::string loss;
  RunStart run;  // Its history is kept current.
  int64_t step = 0;
  std::vector<Point> step_losses;  // Of this sitting.
  std::vector<Preview> previews;
  int64_t previews_step = 0;
  bool ended = false;  // Until then the page reloads itself.
};

std::string report_page(const RunView& view);

}  // namespace ortrain
