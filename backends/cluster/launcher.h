// Finds out whether mpirun or srun started this process, and if so meets the others.
#pragma once

#include <filesystem>

#include "backends/cluster/network.h"

namespace ortrain {

// Whether this is one of several processes of a job. It only reads the environment.
bool is_under_launcher();

// Loads the MPI plug-in.
std::unique_ptr<Network> open_network(const std::filesystem::path& plugin);

// The processes of the job that are on this machine.
struct Neighbours {
  int position = 0;  // This one's among them.
  int count = 1;
  std::vector<int> machine_of_rank;
};

Neighbours find_neighbours(Network& network);

}  // namespace ortrain
