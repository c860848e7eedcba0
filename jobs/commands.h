// What job.cpp chooses among: a function for each thing that a user does, each in the file of its name.
#pragma once

#include "jobs/job.h"

namespace ortrain {

std::unique_ptr<Job> prepare_training(Recipe recipe, Engine& engine, const Handover& handover);
std::unique_ptr<Job> prepare_evaluation(Recipe recipe, Engine& engine, const Handover& handover);
std::unique_ptr<Job> prepare_prediction(Recipe recipe, Engine& engine, Handover handover);
std::unique_ptr<Job> prepare_descent(Recipe recipe, Engine& engine);

// These are quick, and have nothing to prepare.
Answer answer_profile(const Recipe& recipe, Observer& observer);
Answer answer_inspect(const Recipe& recipe, Observer& observer);
Answer answer_devices();
Answer export_model(Recipe recipe, Observer& observer);
Answer make_unet(const Recipe& recipe);
Answer make_cells(const Recipe& recipe);
Answer make_recipe(Recipe recipe, Observer& observer);

// For those three. Throws an Error if the path exists, unless the recipe says to overwrite.
void require_free(const std::filesystem::path& path, const Recipe& recipe);

}  // namespace ortrain
