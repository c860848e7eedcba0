// Which instructions touched which bytes, and which are sure to precede which: what scheduling and verifying share.
// Both walk a program twice, as two runs back to back. Step s is instruction s modulo the program's length.
#pragma once

#include <map>
#include <memory>

#include "compiler/program/program.h"

namespace ortrain {

class VectorClocks {
 public:
  explicit VectorClocks(const Program& program);

  // Steps begin in order, and each then takes its waits.
  void begin(int step);
  void wait(int step, int earlier);
  // Whether `earlier` is sure to have ended when `step` begins.
  bool follows(int step, int earlier) const {
    return (*known_[step])[stream_of(earlier)] >= earlier || same_stream(step, earlier);
  }

 private:
  // For each stream, its latest step that is known to have ended. Steps with no waits share their stream's.
  using Clock = std::vector<int>;

  int stream_of(int step) const { return program_.instructions[step % program_.instructions.size()].stream(); }
  bool same_stream(int a, int b) const { return stream_of(a) == stream_of(b); }

  const Program& program_;
  std::vector<std::shared_ptr<Clock>> known_;
  std::vector<std::shared_ptr<Clock>> latest_;
};

class AccessHistory {
 public:
  struct Segment {
    int64_t end = 0;
    int writer = -1;           // A step; negative for what was there before the program ran.
    int buffer = -1;           // Through which it was written; negative if never.
    std::vector<int> readers;  // Since then, the latest of each stream.
  };

  // Variables and constants start out written.
  explicit AccessHistory(const Program& program);

  // Shows the segments that a span covers as they were before the access, and then records it.
  void access(int step, const Span& span, Access kind, const std::function<void(const Segment&)>& show);

 private:
  using Segments = std::map<int64_t, Segment>;
  static Segments::iterator split(Segments& segments, int64_t at);

  const Program& program_;
  std::vector<Segments> arenas_;
};

}  // namespace ortrain
