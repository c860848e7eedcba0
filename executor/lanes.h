// The streams of this process's devices, and the instructions that need nothing but a stream.
#pragma once

#include "compiler/program/itinerary.h"
#include "executor/arenas.h"

namespace ortrain {

class Lanes {
 public:
  Lanes(Backend& backend, const Arenas& arenas);

  // Makes the streams that the loaded program needs. They stay for later programs.
  void open(const Itinerary& itinerary);
  bool has(int stream) const { return streams_[stream] != nullptr; }
  Stream& at(int stream) const { return *streams_[stream]; }
  Stream& compute(int device) const { return at(device * kLaneCount + static_cast<int>(Lane::compute)); }
  // Both wait for all work. The second forgets its errors: they have been reported, or no longer matter.
  void settle() const;
  void drain() const;

  // A launch or a copy. See KernelArguments for `fresh`.
  void enqueue(const Instruction& instruction, bool fresh) const;
  // The collective that begins at `first`, for those of its members that are in `own`.
  void enqueue_collective(int first, const std::vector<int>& own) const;

 private:
  void enqueue_copy(Stream& stream, const Copy& copy) const;

  Backend& backend_;
  const Arenas& arenas_;
  std::vector<std::unique_ptr<Stream>> streams_;
};

}  // namespace ortrain
