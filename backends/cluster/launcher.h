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

// Given the UUIDs of the GPUs that each rank sees, the positions of those that a rank takes. Ranks that see the same
// GPUs share them out as evenly as can be. Throws an Error if a rank would be left with none.
std::vector<int> share_of_gpus(const std::vector<std::vector<std::string>>& seen_by_rank, int rank);
// All processes call this together.
std::vector<std::string> own_gpus(Network& network, const std::vector<DeviceInfo>& visible);

}  // namespace ortrain
