#include "executor/loop_runner.h"

#include <algorithm>

#include "runtime/error.h"

namespace ortrain {
namespace {

// More runs than this are cheaper to pack on the host than to copy one by one.
constexpr int64_t kMostDirectCopies = 16;

// Bytes that are contiguous both in a spilled operand and in a packed box of it.
struct Stretch {
  int64_t spilled = 0;
  int64_t packed = 0;
  int64_t bytes = 0;
};

// In the order in which they lie in the operand.
std::vector<Stretch> stretches_of(const LoopOperand& far, const Region& box) {
  const int64_t size = size_of(far.operand.dtype);
  std::vector<Stretch> stretches;
  for_each_block(far.blocks, far.operand.region, box, [&](const Region& block, int64_t block_offset) {
    const Region common = intersect(block, box);
    // Inner axes that are whole on both sides, and the one before them, are contiguous.
    int64_t length = 1;
    for (size_t axis = common.size(); axis-- > 0;) {
      length *= common[axis].size();
      if (common[axis] != block[axis] || common[axis] != box[axis]) break;
    }
    for (const Region& run : slabs_of(common, length))
      stretches.push_back({(block_offset + offset_of(run, block)) * size, offset_of(run, box) * size, length * size});
  });
  return stretches;
}

}  // namespace

class LoopRunner::Run {
 public:
  Run(LoopRunner& runner, const Loop& loop, Stream& compute, const Feed& feed)
      : runner_(runner),
        arenas_(runner.arenas_),
        loop_(loop),
        tiles_(*loop.tiles),
        compute_(compute),
        feed_(feed),
        own_(arenas_.local_number(runner.device_)) {
    for (int turn = 0; turn < kTilesInFlight; ++turn) {
      for (const Area area : {Area::loaded, Area::stored, Area::scratch})
        turns_[turn].areas[static_cast<int>(area)] = arenas_.address(loop.workspace) + tiles_.offset_of(area, turn);
    }
  }

  // After a failure too, nothing may be left that uses the turns.
  ~Run() {
    for (Turn& turn : turns_) {
      if (turn.stored.valid()) turn.stored.wait();
    }
  }
  Run(const Run&) = delete;
  Run& operator=(const Run&) = delete;

  void all_tiles(const std::function<void()>& count_tile) {
    const Counts counts = tiles_.counts();
    std::array<std::vector<int64_t>, kDirectionCount> class_of;
    for (int direction = 0; direction < kDirectionCount; ++direction) {
      class_of[direction].resize(counts[direction]);
      for (int64_t kind = 0; kind < std::ssize(tiles_.classes[direction]); ++kind) {
        for (int64_t position : tiles_.classes[direction][kind]) class_of[direction][position] = kind;
      }
    }
    for (const std::unique_ptr<Event>& computed : runner_.computed_) compute_.record(*computed);
    for (int64_t number = 0; number < cell_count(counts) && !runner_.feeder_.has_failed(); ++number) {
      Tile tile{.cell = cell_at(counts, number), .turn = &turns_[number % kTilesInFlight]};
      int64_t body = 0;
      for (int direction = 0; direction < kDirectionCount; ++direction)
        body = body * std::ssize(tiles_.classes[direction]) + class_of[direction][tile.cell[direction]];
      tile.body = &tiles_.bodies[body];
      start(tile, *runner_.computed_[number % kTilesInFlight]);
      on_host(count_tile);
    }
    for (Turn& turn : turns_) {
      if (turn.stored.valid()) turn.stored.get();
    }
  }

 private:
  // What one of the tiles in flight holds.
  struct Turn {
    std::array<std::byte*, kAreaCount> areas{};
    std::vector<std::shared_ptr<const Kernel>> moved_kernels;
    std::future<void> stored;
  };

  struct Tile {
    Cell cell{};
    Turn* turn = nullptr;
    const Body* body = nullptr;
    std::vector<std::byte*> buffers;

    std::byte* address(const Span& span) const {
      return span.bytes == 0 ? nullptr : buffers[span.buffer] + span.offset;
    }
  };

  void on_host(const std::function<void()>& action) const {
    try {
      if (!runner_.feeder_.has_failed()) action();
    } catch (...) {
      runner_.feeder_.report(std::current_exception());
    }
  }

  void locate(Tile& tile) const {
    for (const auto& place : tile.body->places)
      tile.buffers.push_back(place ? tile.turn->areas[static_cast<int>(place->first)] + place->second : nullptr);
    for (const Alias& alias : tile.body->aliases) {
      const Operand& operand = tiles_.operands[alias.operand].operand;
      const int64_t moved = alias.motion.tracks.empty() ? 0
                                                        : offset_of(alias.motion.at(tile.cell), operand.region) -
                                                              offset_of(alias.motion.first, operand.region);
      tile.buffers[alias.buffer] = arenas_.address(loop_.spans[alias.operand].first) + moved * size_of(operand.dtype);
    }
  }

  void start(Tile& tile, Event& computed) {
    locate(tile);
    computed.synchronize();
    for (const TileTransfer& load : tile.body->loads) transfer(tile, load, false);
    if (tile.turn->stored.valid()) tile.turn->stored.get();
    if (runner_.feeder_.has_failed()) return;
    tile.turn->moved_kernels.clear();
    try {
      for (const Instruction& instruction : tile.body->program.instructions) enqueue(tile, instruction);
    } catch (...) {
      compute_.synchronize();
      throw;
    }
    compute_.record(computed);
    last_tile_ = &computed;
    std::future<void>& stored = tile.turn->stored;
    stored = runner_.storer_.post([this, tile = std::move(tile), &computed] {
      computed.synchronize();
      for (const TileTransfer& store : tile.body->stores) transfer(tile, store, true);
    });
  }

  const Kernel& kernel_for(const Tile& tile, const Launch& launch) const {
    const auto moving = std::ranges::find(tile.body->moving, launch.kernel.get(), &MovingKernel::planned);
    if (moving == tile.body->moving.end()) return *launch.kernel;
    KernelRequest request = moving->request;
    for (size_t i = 0; i < request.inputs.size(); ++i) request.inputs[i].region = moving->inputs[i].at(tile.cell);
    for (size_t i = 0; i < request.outputs.size(); ++i) request.outputs[i].region = moving->outputs[i].at(tile.cell);
    const Kernel& kernel =
        *tile.turn->moved_kernels.emplace_back(runner_.backend_.make_kernel(runner_.device_, request));
    check(kernel.workspace_bytes() <= launch.workspace.bytes && kernel.kept_bytes() <= launch.kept.bytes,
          "a tile's {} needs more memory than the first of its class", launch.op->name());
    return kernel;
  }

  void enqueue(const Tile& tile, const Instruction& instruction) const {
    if (const auto* copy = instruction.as<Copy>())
      return compute_.copy(tile.address(copy->target), own_, tile.address(copy->source), own_, copy->source.bytes);
    const Launch& launch = *instruction.as<Launch>();
    KernelArguments arguments{.workspace = tile.address(launch.workspace), .kept = tile.address(launch.kept)};
    for (const Span& span : launch.inputs) arguments.inputs.push_back(tile.address(span));
    for (const Span& span : launch.outputs) arguments.outputs.push_back(tile.address(span));
    kernel_for(tile, launch).launch(compute_, arguments, instruction.layer);
  }

  // Between the far side and a packed box in the host's memory.
  void transfer_on_host(const TileTransfer& what, const Region& box, std::byte* data, bool stores) const {
    if (what.operand == TileTransfer::kFeed) {
      if (!stores) runner_.feeder_.read({what.name, box, data, element_count(box) * size_of(what.dtype)}, *last_tile_);
      if (stores && feed_.write) feed_.write(what.name, box, data);
      return;
    }
    const Span& span = loop_.spans[what.operand].first;
    const LoopOperand& far = tiles_.operands[what.operand];
    const int64_t start = arenas_.program()->buffers[span.buffer].offset + span.offset;
    for (const auto [spilled, packed, bytes] : stretches_of(far, box)) {
      if (far.tier == Tier::disk) {
        const SpillFile& file = arenas_.disk(runner_.device_);
        stores ? file.write(start + spilled, data + packed, bytes) : file.read(start + spilled, data + packed, bytes);
      } else {
        std::byte* there = arenas_.address(span) + spilled;
        std::copy_n(stores ? data + packed : there, bytes, stores ? there : data + packed);
      }
    }
  }

  // Is done when it returns.
  void transfer(const Tile& tile, const TileTransfer& what, bool stores) const {
    const Region box = what.motion.at(tile.cell);
    std::byte* near = tile.address(what.span);
    if (runner_.backend_.devices()[runner_.device_].shares_host_memory)
      return on_host([&] { transfer_on_host(what, box, near, stores); });

    Stream& stream = stores ? *runner_.store_stream_ : *runner_.load_stream_;
    const auto copy = [&](std::byte* on_device, std::byte* pinned, int64_t bytes) {
      stores ? stream.copy(pinned, kHost, on_device, own_, bytes) : stream.copy(on_device, own_, pinned, kHost, bytes);
    };
    if (what.operand != TileTransfer::kFeed && tiles_.operands[what.operand].tier == Tier::host) {
      const std::vector<Stretch> stretches = stretches_of(tiles_.operands[what.operand], box);
      if (std::ssize(stretches) <= kMostDirectCopies) {
        std::byte* far = arenas_.address(loop_.spans[what.operand].first);
        for (const auto [spilled, packed, bytes] : stretches) copy(near + packed, far + spilled, bytes);
        return stream.synchronize();
      }
    }
    const int64_t half = loop_.staging.bytes / 2;
    std::byte* staging = arenas_.address(loop_.staging) + (stores ? half : 0);
    const int64_t size = size_of(what.dtype);
    for (const Region& slab : slabs_of(box, half / size)) {
      if (!stores) on_host([&] { transfer_on_host(what, slab, staging, false); });
      copy(near + offset_of(slab, box) * size, staging, element_count(slab) * size);
      stream.synchronize();
      if (stores) on_host([&] { transfer_on_host(what, slab, staging, true); });
    }
  }

  LoopRunner& runner_;
  const Arenas& arenas_;
  const Loop& loop_;
  const Tiles& tiles_;
  Stream& compute_;
  const Feed& feed_;
  int own_;                                              // The device's number for streams.
  const Event* last_tile_ = runner_.computed_[0].get();  // Reached when the device has nothing more to compute.
  std::array<Turn, kTilesInFlight> turns_;
};

LoopRunner::LoopRunner(Backend& backend, const Arenas& arenas, Feeder& feeder, int device)
    : backend_(backend), arenas_(arenas), feeder_(feeder), device_(device) {
  for (std::unique_ptr<Event>& computed : computed_) computed = backend.make_event(device, false);
  if (backend.devices()[device].shares_host_memory) return;
  load_stream_ = backend.make_stream(device);
  store_stream_ = backend.make_stream(device);
}

void LoopRunner::run(const Loop& loop, Stream& compute, const Feed& feed, const std::function<void()>& count_tile) {
  Run(*this, loop, compute, feed).all_tiles(count_tile);
}

}  // namespace ortrain
