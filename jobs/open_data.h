// Opens a job's images and targets as its model needs them.
#pragma once

#include <variant>

#include "jobs/engine.h"

namespace ortrain {

// Paired by position.
struct ItemPairs {
  data::ImageSet images;
  data::ImageSet targets;
  data::ImageSet weights;  // May be empty.
};

struct Iterable {
  // Gives the next batch, and nothing at the end of a pass. The call after that begins the next pass.
  std::function<std::optional<ItemPairs>()> next;
  std::optional<int64_t> length;
};

using HandedData = std::variant<ItemPairs, Iterable>;

// Reads all later masks as it read the first. The observer hears the data's warnings.
class DataOpener {
 public:
  DataOpener(Engine& engine, const Recipe& recipe);

  // What is handed over, or else what the paths hold.
  OpenData open(const std::optional<HandedData>& handed, const std::filesystem::path& images,
                const std::filesystem::path& targets, const NamedPaths& further);

 private:
  void follow(const data::Dataset& first);
  OpenData open_iterable(const Iterable& iterable, const SharedInputs& shared);

  Engine& engine_;
  ImageOptions images_;
  data::DatasetOptions options_;
};

// The training part and the validation part, by --val-split or --folds.
std::pair<Examples, Examples> held_out_of(const Examples& all, const Recipe& recipe);

// Fills in the task that the data have, and the default loss for it. Tells the observer both, with the classes.
void settle_task(Loss& loss, const data::Dataset& data, Observer& observer);
// Throws an Error if every pixel is ignored. `what` is "validation set" or the like.
void require_something_counted(const OpenData& data, const std::string& what);

}  // namespace ortrain
