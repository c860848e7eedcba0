// What --json prints.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include "jobs/devices.h"
#include "jobs/training_loop.h"
#include "models/summary.h"

namespace ortrain {

using Json = nlohmann::ordered_json;

// Text that is not UTF-8 gets replacement characters, and a number that is not finite becomes null.
std::string dump(const Json& json);
// {"strategy", "devices"}
Json plan_json(const Plan& plan);

std::string to_json(const TrainResult& result, const std::vector<std::string>& class_names);
std::string to_json(const Scores& scores, const std::vector<std::string>& class_names);
std::string descent_json(int64_t steps, double loss, double step_seconds, const Plan& plan);
std::string dry_run_json(int64_t host_bytes, const Plan& most);
std::string to_json(const Summary& summary, const Metadata& card);
std::string to_json(const Machine& machine);
// {"out": path, name: count}
std::string written_json(const std::filesystem::path& out, const std::string& name, int64_t count);

}  // namespace ortrain
