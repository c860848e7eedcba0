// A pass over a device's tiles, with one body for each class of tile.
// A tile is loaded, computed and stored. What is loaded and what is stored lie in areas of their own, of which tiles
// take two in turn, so one tile's kernels run beside the next one's loads and the last one's stores.
#pragma once

#include <optional>

#include "compiler/program/program.h"
#include "compiler/split/mesh.h"

namespace ortrain {

inline constexpr int kTilesInFlight = 2;

// A box that moves with the tile.
struct Motion {
  struct Track {
    int axis = 0;
    int direction = 0;
    std::vector<int64_t> shifts;  // By the tile's position in that direction.
  };

  Region first;  // For the first tile of the class.
  std::vector<Track> tracks;

  Region at(const Cell& cell) const;
};

// How a spilled region lies in memory or on disk: as the packed boxes between these edges of each axis, one after
// another. They are the tiles that wrote it, so each of those is one run. With no edges the region is one block.
using Blocks = std::vector<std::vector<int64_t>>;

// Visits the blocks that a box touches, each with the number of elements that lie before it.
void for_each_block(const Blocks& blocks, const Region& region, const Region& box,
                    const std::function<void(const Region& block, int64_t offset)>& visit);

// What one of Loop::spans holds.
struct LoopOperand {
  Operand operand;
  Tier tier = Tier::device;
  Blocks blocks;
};

// A body's buffer that is an operand in the device's memory. It begins as much further on as the box has moved.
struct Alias {
  int buffer = 0;
  int operand = 0;
  Motion motion;
};

// Between a body's buffer and a spilled operand, or the feed.
struct TileTransfer {
  static constexpr int kFeed = -1;

  int operand = kFeed;
  std::string name;  // In the feed.
  DType dtype = DType::f32;
  Motion motion;
  Span span;
};

// A kernel whose op depends on its position. For each tile it is made from the request with the regions moved.
struct MovingKernel {
  const Kernel* planned = nullptr;
  KernelRequest request;
  std::vector<Motion> inputs;
  std::vector<Motion> outputs;
};

enum class Area { loaded, stored, scratch };
inline constexpr int kAreaCount = 3;

struct Body {
  // For one device, all on the compute stream. Aliases and what is loaded are its variables.
  Program program;
  std::vector<Alias> aliases;
  std::vector<TileTransfer> loads;
  std::vector<TileTransfer> stores;
  std::vector<MovingKernel> moving;
  // By buffer: its area and its offset there. An alias has neither.
  std::vector<std::optional<std::pair<Area, int64_t>>> places;
  std::array<int64_t, kAreaCount> area_bytes{};
};

struct Tiles {
  // In each direction: the positions of each class, ascending.
  std::array<std::vector<std::vector<int64_t>>, kDirectionCount> classes{{{{0}}, {{0}}, {{0}}, {{0}}}};
  std::vector<Body> bodies;  // One for each choice of a class in every direction, in row-major order.
  std::vector<LoopOperand> operands;
  Counts shape = kUncut;  // Of a full tile, for people.

  Counts counts() const;
  Counts class_counts() const;
  int64_t tiles_of(size_t body) const;
  // Where an area begins in the workspace, for the first or the second tile in flight.
  int64_t offset_of(Area area, int turn) const;
  int64_t workspace_bytes() const;
  // A GPU's loads, and its stores, pass through this much pinned memory a slab at a time.
  int64_t staging_bytes() const;
};

// Of one tile.
struct TileWork {
  double flops = 0;
  int64_t moved_bytes = 0;  // In the device's memory.
  int64_t calls = 0;        // Launches and copies.
};
TileWork work_of(const Body& body);

// With those of its loops' bodies.
size_t count_instructions(const Program& program);

// Assigns the memory of a body whose program is complete.
void lay_out(Body& body);

// Throws an InternalError unless every tile has one body, which verify() accepts, whose buffers lie within the
// workspace, whose boxes stay within their operands wherever they move, and which writes all that it stores.
void verify_loop(const Program& program, const Instruction& instruction);

// How long one tile takes to load, to compute and to store.
struct TileTime {
  double compute = 0;
  double load = 0;
  double store = 0;

  // The device's own tier stands for the feed.
  void add_transfer(const DeviceInfo& device, Tier tier, double bytes, bool is_contiguous, double TileTime::* side);
  // From one tile to the next, and what the first and the last add because nothing runs beside them.
  double pace() const;
  double fill() const;

 private:
  double disk_ = 0;
};

// The time of a whole loop, given that of a body's kernels.
double loop_seconds(const Tiles& tiles, const DeviceInfo& device,
                    const std::function<double(const Program&)>& seconds_of);

}  // namespace ortrain
