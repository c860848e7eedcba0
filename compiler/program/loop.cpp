#include "compiler/program/loop.h"

#include <algorithm>
#include <utility>

#include "compiler/program/assign_memory.h"
#include "compiler/program/verify.h"
#include "runtime/error.h"
#include "runtime/units.h"

namespace ortrain {
namespace {

// What the devices' descriptions do not cover: a local disk behind the page cache, one core's copying of strided boxes,
// and the host's wait for a tile.
constexpr double kDiskBytesPerSecond = 1.5e9;
constexpr double kPackedBytesPerSecond = 8e9;
constexpr double kSecondsPerTile = 50e-6;

constexpr int64_t kMostStagedBytes = 16 * kMiB;

int64_t largest(const std::vector<Body>& bodies, Area area) {
  int64_t bytes = 0;
  for (const Body& body : bodies) bytes = std::max(bytes, body.area_bytes[static_cast<int>(area)]);
  return bytes;
}

class LoopVerifier {
 public:
  LoopVerifier(const Program& program, const Instruction& instruction)
      : program_(program), instruction_(instruction), loop_(*instruction.as<Loop>()), tiles_(*loop_.tiles) {}

  void run() const {
    require(loop_.spans.size() == tiles_.operands.size() && loop_.workspace.bytes >= tiles_.workspace_bytes(),
            "lacks memory");
    for (size_t i = 0; i < loop_.spans.size(); ++i) {
      const Span& span = loop_.spans[i].first;
      require(span.bytes == tiles_.operands[i].operand.bytes() &&
                  program_.buffers[span.buffer].tier == tiles_.operands[i].tier,
              "has an operand that is not what its span holds");
    }
    for (const std::vector<std::vector<int64_t>>& classes : tiles_.classes) {
      std::vector<int64_t> positions;
      for (const std::vector<int64_t>& some : classes) positions.insert(positions.end(), some.begin(), some.end());
      std::ranges::sort(positions);
      for (int64_t i = 0; i < std::ssize(positions); ++i) require(positions[i] == i, "skips or repeats a tile");
    }
    require(std::ssize(tiles_.bodies) == cell_count(tiles_.class_counts()), "has a class of tiles with no body");
    for (const Body& body : tiles_.bodies) verify_body(body);
  }

 private:
  void require(bool holds, const char* fault) const {
    if (holds) return;
    bug("verify: the loop of '{}' on {} {}", instruction_.layer, program_.devices[instruction_.device].name, fault);
  }

  void require_inside(const Motion& motion, int operand, bool writes) const {
    Region reach = motion.first;
    for (const Motion::Track& track : motion.tracks) {
      reach[track.axis].begin += std::ranges::min(track.shifts);
      reach[track.axis].end += std::ranges::max(track.shifts);
    }
    require(contains(tiles_.operands.at(operand).operand.region, reach), "moves a box outside its operand");
    require(!writes || loop_.spans[operand].second != Access::read, "writes an operand that it may only read");
  }

  void verify_body(const Body& body) const {
    verify(body.program);
    std::vector<int64_t> written(body.program.buffers.size());
    for (const Instruction& instruction : body.program.instructions) {
      require(instruction.lane == Lane::compute, "has a body that leaves the compute stream");
      for_each_span(instruction, [&](const Span& span, Access access) {
        if (access == Access::write) written[span.buffer] += span.bytes;
      });
    }
    for (const Alias& alias : body.aliases) require_inside(alias.motion, alias.operand, written[alias.buffer] > 0);
    const auto verify_transfer = [&](const TileTransfer& transfer, Area area) {
      const auto& place = body.places[transfer.span.buffer];
      if (transfer.operand != TileTransfer::kFeed)
        require_inside(transfer.motion, transfer.operand, area == Area::stored);
      require(!place || place->first == area, "has a transfer that races with another tile's kernels");
      require(!place || written[transfer.span.buffer] == (area == Area::stored ? transfer.span.bytes : 0),
              "does not write once what it stores, or writes what it loads");
    };
    for (const TileTransfer& load : body.loads) verify_transfer(load, Area::loaded);
    for (const TileTransfer& store : body.stores) verify_transfer(store, Area::stored);
    for (size_t index = 0; index < written.size(); ++index) {
      const Buffer& buffer = body.program.buffers[index];
      if (!body.places[index] || buffer.offset < 0) continue;
      const auto [area, offset] = *body.places[index];
      require(offset >= 0 && offset + buffer.bytes <= body.area_bytes[static_cast<int>(area)],
              "has a buffer outside its workspace");
    }
  }

  const Program& program_;
  const Instruction& instruction_;
  const Loop& loop_;
  const Tiles& tiles_;
};

}  // namespace

Region Motion::at(const Cell& cell) const {
  Region box = first;
  for (const Track& track : tracks) {
    const int64_t shift = track.shifts[cell[track.direction]];
    box[track.axis] = {box[track.axis].begin + shift, box[track.axis].end + shift};
  }
  return box;
}

void for_each_block(const Blocks& blocks, const Region& region, const Region& box,
                    const std::function<void(const Region&, int64_t)>& visit) {
  if (blocks.empty()) return visit(region, 0);
  const Shape strides = packed_strides(shape_of(region));
  Region block = region;
  // A block lies behind the whole slabs before it, each as thick as the block is along the outer axes.
  const auto descend = [&](const auto& self, size_t axis, int64_t offset, int64_t thickness) -> void {
    if (axis == region.size()) return visit(block, offset);
    const std::vector<int64_t>& edges = blocks[axis];
    for (auto edge = std::ranges::upper_bound(edges, box[axis].begin) - 1; *edge < box[axis].end; ++edge) {
      block[axis] = {edge[0], edge[1]};
      self(self, axis + 1, offset + thickness * (edge[0] - edges[0]) * strides[axis], thickness * block[axis].size());
    }
  };
  descend(descend, 0, 0, 1);
}

Counts Tiles::counts() const {
  Counts result{};
  for (int direction = 0; direction < kDirectionCount; ++direction) {
    for (const std::vector<int64_t>& positions : classes[direction]) result[direction] += std::ssize(positions);
  }
  return result;
}

Counts Tiles::class_counts() const {
  Counts result{};
  for (int direction = 0; direction < kDirectionCount; ++direction) result[direction] = std::ssize(classes[direction]);
  return result;
}

int64_t Tiles::tiles_of(size_t body) const {
  const Cell kind = cell_at(class_counts(), static_cast<int64_t>(body));
  int64_t count = 1;
  for (int direction = 0; direction < kDirectionCount; ++direction)
    count *= std::ssize(classes[direction][kind[direction]]);
  return count;
}

int64_t Tiles::offset_of(Area area, int turn) const {
  const int64_t turns = std::min<int64_t>(kTilesInFlight, cell_count(counts()));
  const int64_t loaded = largest(bodies, Area::loaded);
  const int64_t one_turn = loaded + largest(bodies, Area::stored);
  if (area == Area::scratch) return turns * one_turn;
  return turn % turns * one_turn + (area == Area::stored ? loaded : 0);
}

int64_t Tiles::workspace_bytes() const { return offset_of(Area::scratch, 0) + largest(bodies, Area::scratch); }

int64_t Tiles::staging_bytes() const {
  int64_t most = 0;
  for (const Body& body : bodies) {
    for (const auto* transfers : {&body.loads, &body.stores}) {
      for (const TileTransfer& transfer : *transfers) most = std::max(most, transfer.span.bytes);
    }
  }
  return round_up(std::min(most, kMostStagedBytes), kBufferAlignment);
}

TileWork work_of(const Body& body) {
  TileWork work;
  for (const Instruction& instruction : body.program.instructions) {
    const auto* launch = instruction.as<Launch>();
    work.flops += launch != nullptr ? launch->flops : 0;
    work.moved_bytes +=
        launch != nullptr ? launch->bytes_moved + launch->kernel->extra_bytes() : 2 * transferred_bytes(instruction);
    work.calls += launch != nullptr ? launch->kernel->launches() : 1;
  }
  for (const auto* transfers : {&body.loads, &body.stores}) {
    for (const TileTransfer& transfer : *transfers) {
      work.moved_bytes += transfer.span.bytes;
      work.calls += ceil_div(transfer.span.bytes, kMostStagedBytes);
    }
  }
  return work;
}

size_t count_instructions(const Program& program) {
  size_t count = program.instructions.size();
  for (const Instruction& instruction : program.instructions) {
    const auto* loop = instruction.as<Loop>();
    if (loop == nullptr) continue;
    for (const Body& body : loop->tiles->bodies) count += body.program.instructions.size();
  }
  return count;
}

void lay_out(Body& body) {
  Program& program = body.program;
  share_buffers(program);
  assign_memory(program);
  // The persistent buffers come first in the arena, and the rest is scratch.
  int64_t scratch_begin = 0;
  for (const Buffer& buffer : program.buffers)
    scratch_begin += buffer.persistent ? round_up(buffer.bytes, kBufferAlignment) : 0;
  for (const Buffer& buffer : program.buffers)
    body.places.emplace_back(
        std::pair(buffer.persistent ? Area::stored : Area::scratch, buffer.offset - scratch_begin));
  for (const TileTransfer& load : body.loads) body.places[load.span.buffer]->first = Area::loaded;
  for (const Alias& alias : body.aliases) body.places[alias.buffer].reset();
  for (size_t index = 0; index < program.buffers.size(); ++index) {
    if (!body.places[index] || !program.buffers[index].persistent) continue;
    auto& [area, offset] = *body.places[index];
    int64_t& end = body.area_bytes[static_cast<int>(area)];
    offset = std::exchange(end, end + round_up(program.buffers[index].bytes, kBufferAlignment));
  }
  body.area_bytes[static_cast<int>(Area::scratch)] = program.arena(0, Tier::device) - scratch_begin;
}

void verify_loop(const Program& program, const Instruction& instruction) { LoopVerifier(program, instruction).run(); }

void TileTime::add_transfer(const DeviceInfo& device, Tier tier, double bytes, bool is_contiguous,
                            double TileTime::* side) {
  if (!device.shares_host_memory) this->*side += device.launch_seconds + bytes / device.host_bytes_per_second;
  if (tier == Tier::disk) {
    this->*side += bytes / kDiskBytesPerSecond;
    disk_ += bytes / kDiskBytesPerSecond;
  } else if (tier == Tier::device || !is_contiguous) {
    this->*side += bytes / kPackedBytesPerSecond;
  }
}

double TileTime::pace() const { return kSecondsPerTile + std::max({compute, load, store, disk_}); }

double TileTime::fill() const { return compute + load + store - std::max({compute, load, store, disk_}); }

double loop_seconds(const Tiles& tiles, const DeviceInfo& device,
                    const std::function<double(const Program&)>& seconds_of) {
  double seconds = 0;
  double fill = 0;
  for (size_t index = 0; index < tiles.bodies.size(); ++index) {
    const Body& body = tiles.bodies[index];
    TileTime time;
    time.compute = seconds_of(body.program);
    for (const auto* transfers : {&body.loads, &body.stores}) {
      for (const TileTransfer& transfer : *transfers) {
        const bool stores = transfers == &body.stores;
        const LoopOperand* far = transfer.operand == TileTransfer::kFeed ? nullptr : &tiles.operands[transfer.operand];
        time.add_transfer(device, far != nullptr ? far->tier : Tier::device, static_cast<double>(transfer.span.bytes),
                          far != nullptr && (stores || is_contiguous(transfer.motion.first, far->operand.region)),
                          stores ? &TileTime::store : &TileTime::load);
      }
    }
    seconds += static_cast<double>(tiles.tiles_of(index)) * time.pace();
    fill = std::max(fill, time.fill());
  }
  return seconds + fill;
}

}  // namespace ortrain
