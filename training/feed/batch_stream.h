// Training and evaluation on batches that the caller hands over one by one, as from a generator.
#pragma once

#include "jobs/train.h"

namespace ortrain {

// Gives the next batch, and nothing at the end of a pass. The call after that begins the next pass.
using BatchStream = std::function<std::optional<Examples>()>;

Scores evaluate_stream(Engine& engine, const BatchStream& stream, const Objective& objective);

// A stream cannot be rewound, so there are no checkpoints, and the caller does its own batching and augmentation.
// `validate` may be empty.
std::vector<EpochRecord> train_on_stream(Engine& engine, const BatchStream& stream,
                                         const std::function<Scores()>& validate, const TrainOptions& options);

}  // namespace ortrain
