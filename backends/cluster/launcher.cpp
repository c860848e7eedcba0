#include "backends/cluster/launcher.h"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>

#include "runtime/error.h"

namespace ortrain {
namespace {

constexpr double kDefaultTimeoutSeconds = 600;

double number_in(const char* variable, double otherwise) {
  const char* value = std::getenv(variable);
  return value != nullptr ? std::strtod(value, nullptr) : otherwise;
}

}  // namespace

// SLURM_NTASKS would also be set in a batch script's own shell, where there is only one process.
bool is_under_launcher() {
  constexpr std::array kWorldSizes{"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"};
  return std::ranges::any_of(kWorldSizes, [](const char* variable) { return number_in(variable, 1) > 1; });
}

std::unique_ptr<Network> open_network(const std::filesystem::path& plugin) {
  const double timeout = number_in("ORTRAIN_RANK_TIMEOUT", kDefaultTimeoutSeconds);
  if (!(timeout > 0)) fail("ORTRAIN_RANK_TIMEOUT must be a number of seconds above 0.");
  // Open MPI's own plug-ins need its symbols to be global.
  void* library = dlopen(plugin.c_str(), RTLD_NOW | RTLD_GLOBAL);
  void* entry = library != nullptr ? dlsym(library, kNetworkPluginSymbol) : nullptr;
  if (entry == nullptr)
    fail("cannot load MPI: {}. Add the folder of Open MPI's libraries to LD_LIBRARY_PATH.", dlerror());
  std::unique_ptr<Network> network(reinterpret_cast<decltype(&ortrain_open_network)>(entry)(timeout));
  if (network->size() == 1) {
    fail("a launcher started several processes, but MPI sees only one. Use Open MPI's mpirun, or srun --mpi=pmix.");
  }
  return network;
}

Neighbours find_neighbours(Network& network) {
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  const std::vector<std::string> hosts = network.all_gather(host.data());
  Neighbours neighbours{static_cast<int>(std::count(hosts.begin(), hosts.begin() + network.rank(), host.data())),
                        static_cast<int>(std::ranges::count(hosts, host.data()))};
  for (const std::string& name : hosts) {
    neighbours.machine_of_rank.push_back(static_cast<int>(std::ranges::find(hosts, name) - hosts.begin()));
  }
  return neighbours;
}

}  // namespace ortrain
