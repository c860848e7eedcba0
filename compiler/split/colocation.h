// Which layers and variables are owned by one device. All the others are split or mirrored.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "compiler/split/plan_options.h"
#include "runtime/backend.h"
#include "runtime/graph.h"

namespace ortrain {

struct Owners {
  std::map<std::string, int> layers;
  std::map<std::string, int> groups;  // Colocation groups of variables.
};

// A layer goes with the variables that it reads, and a variable with its group. Throws an Error that names both sides
// if pins and ties contradict each other. With `shares`, one a device, every layer gets an owner: they are dealt out
// in order, so that each device holds its share of the memory.
Owners choose_owners(const Graph& graph, const std::vector<DeviceInfo>& devices, const PlanOptions& options,
                     const std::vector<double>& shares = {});

}  // namespace ortrain
