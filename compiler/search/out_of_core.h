// Weighs the ways to run a graph in passes of tiles: which values are stored, where they wait, and what is made again.
#pragma once

#include "compiler/search/limits.h"
#include "compiler/split/tiles.h"

namespace ortrain {

// A staging and its estimate.
struct Sketch {
  Staging staging;
  double seconds = 0;
  std::vector<double> bytes;  // By device.
};

// Which values a search may store. Storing all its boundaries repeats no expensive op. Storing none takes no memory
// that grows with the image, but margins reach back to the input, and every sum that is needed costs a further pass.
enum class Storing { all_boundaries, fewer };

class OutOfCoreSearch {
 public:
  OutOfCoreSearch(const Graph& graph, const GraphAxes& axes, const Placement& placement,
                  const std::vector<DeviceInfo>& devices, Storing storing);

  // The fastest that fits, if it takes less than `to_beat`.
  std::optional<Sketch> fastest(const Budgets& budgets, double to_beat) const;
  // About the smallest that keeps to the host's memory and the disk. The devices' budgets play no part.
  std::optional<Sketch> leanest(const Budgets& budgets) const;

 private:
  // A value that waits between passes.
  struct Tenant {
    ValueId value = kNoValue;
    std::vector<double> bytes;  // By device.
    int first = 0;
    int last = 0;
    int touches = 0;
  };

  struct Layout {
    Staging staging;
    std::vector<Tenant> tenants;  // In the order in which they are made.
    bool has_margins = false;     // Whether some pass is deep enough for them to be wide.
  };

  // Nothing if it is too long, or its arithmetic alone takes `to_beat`.
  std::optional<Layout> layout_storing(const std::vector<ValueId>& stored, double to_beat) const;
  std::vector<Tenant> tenants_of(const Staging& staging) const;
  // Spills until the tenants take at most `limits`, as far as there is space. Gives the most that each device then
  // holds.
  std::vector<double> spill(const Layout& layout, const std::vector<double>& limits, const Budgets& budgets,
                            std::vector<Tier>& tiers) const;
  // Adds the tiles to the sketch. False if one does not fit its room though it must, or the time passes `to_beat`.
  bool add_tiles(Sketch& sketch, bool must_fit, double to_beat) const;

  const Graph& graph_;
  const GraphAxes& axes_;
  const Placement& placement_;
  const std::vector<DeviceInfo>& devices_;
  PassPlanner planner_;
  std::vector<double> fixed_;                  // By device: its variables and the constants.
  std::vector<std::vector<ValueId>> choices_;  // Of the values to store.
};

}  // namespace ortrain
