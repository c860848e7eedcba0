// What must stay the same for a run to go on, beside its fixed options.
#pragma once

#include "training/feed/examples.h"

namespace ortrain {

// In words for an error message: {"the number of training samples", "40"}. Checkpoints hold them under these names, and
// one that a checkpoint lacks is not held against it.
using Facts = std::map<std::string, std::string>;

inline constexpr const char* kGraphFact = "the model's graph";
inline constexpr const char* kTrainingSamplesFact = "the number of training samples";
inline constexpr const char* kValidationSamplesFact = "the number of validation samples";
inline constexpr const char* kBatchFact = "--batch";
inline constexpr const char* kClassesFact = "the map of --classes and --ignore-label";

// The same in every release.
std::string digest_of(std::string_view bytes);
Facts facts_of(const Model& model, const OpenData& training, const std::optional<OpenData>& validation, int64_t batch);

}  // namespace ortrain
