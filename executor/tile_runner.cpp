#include "executor/tile_runner.h"

#include <algorithm>
#include <numeric>

#include "compiler/split/tiles.h"

namespace ortrain {
namespace {

// A reduction's result so far.
struct Total {
  Tensor tensor;
  Combiner combiner = Combiner::sum;

  void add(const Region& region, const void* elements) {
    Tensor part(shape_of(region), tensor.dtype());
    std::copy_n(static_cast<const std::byte*>(elements), part.bytes(), part.data());
    Tensor merged = tensor.cropped(region);
    for (int64_t i = 0; i < part.size(); ++i) {
      const double a = merged.at(i);
      const double b = part.at(i);
      merged.set(i, combiner == Combiner::sum ? a + b : (combiner == Combiner::max ? std::max(a, b) : std::min(a, b)));
    }
    copy_box(region, merged.data(), region, tensor.data(), whole(tensor.shape()), size_of(tensor.dtype()));
  }
};

}  // namespace

class TileRunner {
  using Tile = Tiling::Tile;
  using Pass = Tiling::Pass;
  using Round = Tiling::Round;

 public:
  TileRunner(const Tiling& tiling, Session& session, Backend& backend, const Feed& feed)
      : tiling_(tiling), session_(session), backend_(backend), feed_(feed) {}

  void run() {
    const std::vector<Tile> tiles = tiling_.tiles(tiling_.side_);
    const int64_t devices = std::ssize(backend_.devices());
    int64_t done = 0;
    for (const Pass& pass : tiling_.passes_) {
      if (pass.reduces) begin_totals(pass);
      for (auto first = tiles.begin(); first != tiles.end();) {
        const auto last = first + std::min(devices, tiles.end() - first);
        start(pass, {first, last});
        if (feed_.progress) feed_.progress(done += last - first, std::ssize(tiles) * std::ssize(tiling_.passes_));
        first = last;
      }
      session_.wait_for_all();
      for (auto& [name, total] : totals_) backend_.broadcast(total.tensor.data(), total.tensor.bytes(), 0);
    }
  }

 private:
  void begin_totals(const Pass& pass) {
    for (int sink : pass.sinks) {
      const Combiner combiner = pass.graph.nodes[sink].op->combiner();
      for (ValueId value : pass.graph.nodes[sink].outputs) {
        totals_[Tiling::result_name(value)] = {
            Tensor::filled(pass.graph.shape(value), identity_of(combiner), pass.graph.dtype(value)), combiner};
      }
    }
  }

  void start(const Pass& pass, const std::vector<Tile>& tiles) {
    Round round = tiling_.compile(pass, tiles, backend_);
    if (round.owned.empty()) return;
    // Where pooling windows fall can make a tile need a little more than the one that was probed.
    if (!round.plan.fits && start_in_halves(pass, tiles)) return;
    const auto read = [this](const std::string& name, const Region& region, void* elements) {
      if (!totals_.contains(name)) return feed_.read(name, region, elements);
      const Tensor& total = totals_.at(name).tensor;
      copy_box(region, total.data(), whole(total.shape()), elements, region, size_of(total.dtype()));
    };
    const auto write = [this, &pass, owned = std::move(round.owned)](const std::string& name, const Region& region,
                                                                     const void* elements) {
      if (pass.reduces) return totals_.at(name).add(region, elements);
      if (owned.contains(name) && feed_.write) deliver(pass, name, owned.at(name), region, elements);
    };
    session_.start(round.plan, {read, write});
  }

  bool start_in_halves(const Pass& pass, const std::vector<Tile>& tiles) {
    std::array<std::vector<Tile>, 2> halves{tiles, tiles};
    for (size_t i = 0; i < tiles.size(); ++i) {
      const auto longest = std::ranges::max_element(tiles[i], {}, &Range::size) - tiles[i].begin();
      if (tiles[i][longest].size() < 2) return false;
      halves[0][i][longest].end = halves[1][i][longest].begin =
          std::midpoint(tiles[i][longest].begin, tiles[i][longest].end);
    }
    for (const std::vector<Tile>& half : halves) start(pass, half);
    return true;
  }

  // An output that other nodes read was computed with margins, which belong to other tiles.
  void deliver(const Pass& pass, const std::string& name, const std::vector<Region>& owned, const Region& region,
               const void* elements) const {
    const DType dtype = pass.graph.dtype(std::ranges::find(pass.graph.outputs, name, &Output::name)->value);
    for (const Region& own : owned) {
      const Region box = intersect(own, region);
      if (box == region) return feed_.write(name, region, elements);
      if (is_empty(box)) continue;
      Tensor cropped(shape_of(box), dtype);
      copy_box(box, elements, region, cropped.data(), box, size_of(dtype));
      feed_.write(name, box, cropped.data());
    }
  }

  const Tiling& tiling_;
  Session& session_;
  Backend& backend_;
  const Feed& feed_;
  std::map<std::string, Total> totals_;
};

void run_in_tiles(const Tiling& tiling, Session& session, Backend& backend, const Feed& feed) {
  TileRunner runner(tiling, session, backend, feed);
  try {
    runner.run();
  } catch (...) {
    // Runs in flight still use the runner.
    session.wait_for_all();
    throw;
  }
}

}  // namespace ortrain
