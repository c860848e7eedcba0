// Runs a device's loops over tiles.
#pragma once

#include <functional>

#include "compiler/program/loop.h"
#include "executor/feeder.h"

namespace ortrain {

// The calling thread loads a tile and enqueues its kernels, while the device computes the tile before and another
// thread stores the one before that. Streams never wait for the feed or the disk, whose failures go to the feeder and
// end the loop. Runners of different devices may run at once.
class LoopRunner {
 public:
  LoopRunner(Backend& backend, const Arenas& arenas, Feeder& feeder, int device);

  // Starts when the compute stream has caught up, and returns when the last tile is stored.
  void run(const Loop& loop, Stream& compute, const Feed& feed, const std::function<void()>& count_tile);

 private:
  class Run;

  Backend& backend_;
  const Arenas& arenas_;
  Feeder& feeder_;
  int device_;
  std::unique_ptr<Stream> load_stream_;
  std::unique_ptr<Stream> store_stream_;
  std::array<std::unique_ptr<Event>, kTilesInFlight> computed_;
  Workers storer_{1};
};

}  // namespace ortrain
