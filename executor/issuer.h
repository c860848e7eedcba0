// Puts a program's instructions on the devices' streams.
#pragma once

#include "executor/arenas.h"
#include "executor/session.h"

namespace ortrain {

// One thread issues for all devices, in the program's order, so events are recorded before they are waited for and
// collectives reach every device in the same order.
class Issuer {
 public:
  Issuer(Backend& backend, const Arenas& arenas);
  ~Issuer();
  Issuer(const Issuer&) = delete;
  Issuer& operator=(const Issuer&) = delete;

  // Follows the arenas to a new program, or to new values of its variables. No run may be in flight.
  void reset();

  using Events = std::vector<std::unique_ptr<Event>>;
  // Enqueues one run, and gives the events that mark its end. The feed must outlive the run.
  Events issue(const Feed& feed);
  // Does one run to its end. Instructions of other processes get no time.
  std::vector<Timing> run_timed(const Feed& feed);

 private:
  Stream& stream(const Instruction& instruction);
  void issue_group(int first, const Feed& feed, Events* marks);
  void enqueue(const Instruction& instruction, const Feed& feed);
  void enqueue_copy(Stream& stream, const Copy& copy);
  void enqueue_collective(int first);
  Events end_of_run();

  Backend& backend_;
  const Arenas& arenas_;
  std::vector<std::unique_ptr<Stream>> streams_;
  Events events_;  // By instruction; null where nothing waits.
  bool fresh_ = true;
};

}  // namespace ortrain
