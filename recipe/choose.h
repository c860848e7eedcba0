// Chooses a network and how to train it from what the data are like, the devices' speed and the time there is.
#pragma once

#include "recipe/option_file.h"

namespace ortrain {

struct DataTraits {
  data::Survey survey;  // Extents and spacings have three axes, whatever the images have.
  data::Task task = data::Task::classes;
  int64_t outputs = 1;               // Channels.
  int64_t groups = 1;                // That validation can keep apart.
  bool has_absolute_values = false;  // Such as CT's.
};

// One step of training, to be tried.
struct Trial {
  UNetOptions network;
  Shape size;
  int64_t batch = 1;
};

struct Choice {
  UNetOptions network;
  Settings settings;  // All but the model and the data.
  Remarks reasons;    // For those, and for "model".
};

// `step_seconds` gives nothing for a step that does not fit. Throws an Error if not even the smallest does.
Choice choose_recipe(const DataTraits& data, double minutes,
                     const std::function<std::optional<double>(const Trial&)>& step_seconds);

}  // namespace ortrain
