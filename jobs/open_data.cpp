#include "jobs/open_data.h"

#include <algorithm>
#include <utility>

#include "runtime/error.h"

namespace ortrain {
namespace {

data::DatasetOptions dataset_options(const Engine& engine, const Recipe& recipe) {
  const DataOptions& options = recipe.data;
  const Loss& loss = recipe.objective.loss;
  // With --classes even mse and l1 learn from masks, and the model remembers that.
  const bool has_learnt_masks_so =
      engine.card.classes && !recipe_of(kTrain, engine.card.settings).objective.loss.wants_classes();
  const bool masks = loss.wants_classes() || !options.classes.empty() || has_learnt_masks_so;
  if (!masks && !options.ignore_label.empty()) {
    fail("--ignore-label is for masks, and the loss {} takes its targets as numbers. Leave it out, or give --classes.",
         to_string(loss.terms));
  }
  data::DatasetOptions settings{.input = layout_of(engine.model().inputs().front()),
                                .target = layout_of(engine.model().outputs().front()),
                                .preparation = preparation_for(engine.model(), options.images),
                                .masks = masks,
                                .classes = options.classes,
                                .ignore_label = options.ignore_label,
                                .skip_unpaired = options.skip_unpaired};
  if (options.classes.empty()) settings.class_map = engine.card.classes;
  if (options.cache_bytes) settings.cache_bytes = *options.cache_bytes;
  return settings;
}

bool counts_anywhere(const data::Raster& counted) {
  constexpr int64_t kPieceElements = 1 << 20;
  bool counts = !counted;
  if (counts) return true;
  data::for_each_piece(whole(counted.shape()), kPieceElements, [&](const Region& piece) {
    if (counts) return;
    const Tensor values = counted.read(piece);
    counts = std::ranges::any_of(values.floats(), [](float value) { return value > 0; });
  });
  return counts;
}

}  // namespace

DataOpener::DataOpener(Engine& engine, const Recipe& recipe)
    : engine_(engine), images_(recipe.data.images), options_(dataset_options(engine, recipe)) {}

Examples DataOpener::with_further(data::Dataset pairs, const NamedPaths& further, bool has_names) const {
  std::vector<std::string> names(pairs.size());
  for (int64_t i = 0; has_names && i < pairs.size(); ++i) names[i] = pairs.name(i);
  return {std::move(pairs), open_further_inputs(engine_.model(), further, names, images_)};
}

OpenData DataOpener::open(const std::optional<HandedData>& handed, const std::filesystem::path& images,
                          const std::filesystem::path& targets, const NamedPaths& further) {
  if (handed && std::holds_alternative<Iterable>(*handed)) return open_iterable(std::get<Iterable>(*handed), further);
  const ItemPairs* items = handed ? &std::get<ItemPairs>(*handed) : nullptr;
  data::Dataset pairs =
      handed ? data::Dataset(items->images, items->targets, options_) : data::Dataset(images, targets, options_);
  for (const std::string& warning : pairs.warnings()) engine_.observer().warn(warning);
  options_.class_map = pairs.class_map();
  return {with_further(std::move(pairs), further, !handed)};
}

// What holds of a single batch, such as a class that is absent, is not worth a warning.
OpenData DataOpener::open_iterable(const Iterable& iterable, const NamedPaths& further) {
  const auto next_of = [iterable, further](const DataOpener& opener, bool begins_pass) -> std::optional<Examples> {
    std::optional<ItemPairs> items = iterable.next();
    if (!items && !begins_pass) return std::nullopt;
    if (!items) {
      fail(
          "a pass over the batches gave none. A generator lasts for one pass: for more, give something that can be "
          "iterated again.");
    }
    return opener.with_further(data::Dataset(std::move(items->images), std::move(items->targets), opener.options_),
                               further, false);
  };
  const Examples first = *next_of(*this, true);
  options_.class_map = first.pairs.class_map();
  struct Place {
    std::optional<Examples> held;
    bool begins_pass = false;
  };
  const auto stream = [next_of, opener = *this, place = std::make_shared<Place>(Place{first})] {
    std::optional<Examples> next = place->held ? std::exchange(place->held, {}) : next_of(opener, place->begins_pass);
    place->begins_pass = !next;
    return next;
  };
  return {first, stream, iterable.length};
}

void tell_classes(Engine& engine, const data::Dataset& data) {
  if (data.class_map()) engine.observer().note(text("masks: {}", data.class_map()->describe()));
}

void require_something_counted(const OpenData& data, const std::string& what) {
  if (data.stream) return;
  for (int64_t i = 0; i < data.examples.pairs.size(); ++i) {
    if (counts_anywhere(data.examples.pairs.sample(i).weight)) return;
  }
  fail("the {} has nothing to score: every pixel of it is ignored. Check --ignore-label, or give labelled masks.",
       what);
}

}  // namespace ortrain
