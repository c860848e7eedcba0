#include "backends/cluster/launcher.h"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <iterator>
#include <sstream>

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

std::vector<int> share_of_gpus(const std::vector<std::vector<std::string>>& seen_by_rank, int rank) {
  const std::vector<std::string>& seen = seen_by_rank[rank];
  std::vector<int> sharers;
  for (int other = 0; other < std::ssize(seen_by_rank); ++other) {
    if (std::ranges::is_permutation(seen_by_rank[other], seen)) sharers.push_back(other);
  }
  if (sharers.size() > seen.size()) {
    fail("{} ranks see the same {} GPUs, and each needs one of its own. Start at most {} ranks on this machine.",
         sharers.size(), seen.size(), seen.size());
  }
  const auto border = [&](int64_t sharer) { return ceil_div(sharer * std::ssize(seen), std::ssize(sharers)); };
  const int64_t position = std::ranges::find(sharers, rank) - sharers.begin();
  std::vector<int> share;
  for (int64_t i = border(position); i < border(position + 1); ++i) {
    share.push_back(static_cast<int>(std::ranges::find(seen, seen_by_rank[sharers[0]][i]) - seen.begin()));
  }
  return share;
}

std::vector<std::string> own_gpus(Network& network, const std::vector<DeviceInfo>& visible) {
  std::string uuids;
  for (const DeviceInfo& gpu : visible) uuids += gpu.uuid + " ";
  std::vector<std::vector<std::string>> seen_by_rank;
  for (const std::string& line : network.all_gather(uuids)) {
    std::istringstream words(line);
    seen_by_rank.emplace_back(std::istream_iterator<std::string>(words), std::istream_iterator<std::string>());
  }
  std::vector<std::string> names;
  if (visible.empty()) return names;
  for (int position : share_of_gpus(seen_by_rank, network.rank())) names.push_back(visible[position].name);
  return names;
}

}  // namespace ortrain
