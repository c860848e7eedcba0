// What must stay the same for a run to go on.
#pragma once

#include "jobs/train.h"

namespace ortrain {

// In words for an error message: {"--batch", "4"}. Causes come before what follows from them.
using RunIdentity = std::vector<std::pair<std::string, std::string>>;

RunIdentity identity_of(const Model& model, const Examples& training, const std::optional<Examples>& validation,
                        const TrainOptions& options, int64_t batch);

}  // namespace ortrain
