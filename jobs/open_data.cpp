#include "jobs/open_data.h"

#include <algorithm>
#include <set>
#include <utility>

#include "jobs/usage.h"
#include "runtime/error.h"

namespace ortrain {
namespace {

// A budget for the host's memory says that there is little to spare.
int64_t usual_cache_bytes(Engine& engine) {
  constexpr int64_t kWithinABudget = 96 * kMiB;
  const std::vector<DeviceInfo>& devices = engine.backend().devices();
  const DeviceInfo& own = *std::ranges::find(devices, engine.backend().rank(), &DeviceInfo::rank);
  const PlanOptions& plan = engine.execution().plan;
  std::set<int> ranks_here;
  for (const DeviceInfo& device : devices) {
    if (device.machine == own.machine) ranks_here.insert(device.rank);
  }
  const int64_t share = data::default_cache_bytes() / std::ssize(ranks_here);
  return plan.host_memory || (own.shares_host_memory && !plan.memory.empty()) ? std::min(share, kWithinABudget) : share;
}

data::Activation activation_of(const Model& model) {
  const Head head = head_of(model);
  return head == Head::none      ? data::Activation::none
         : head == Head::sigmoid ? data::Activation::sigmoid
                                 : data::Activation::softmax;
}

data::DatasetOptions dataset_options(Engine& engine, const Recipe& recipe) {
  const DataOptions& options = recipe.data;
  const Loss& loss = recipe.objective.loss;
  // With --classes even mse and l1 learn from masks, and the model remembers that.
  const bool has_learnt_masks_so = engine.card.classes && !learnt_loss(engine.card).wants_classes();
  const bool masks = options.task ? options.task != data::Task::values
                                  : loss.wants_classes() || !options.classes.empty() || has_learnt_masks_so;
  if (!masks && loss.wants_classes())
    fail("the loss {} is for classes, and --task is values. Use mse or l1.", to_string(loss.terms));
  if (!masks && !options.ignore_label.empty()) {
    fail("--ignore-label is for masks, and the loss {} takes its targets as numbers. Leave it out, or give --classes.",
         to_string(loss.terms));
  }
  data::DatasetOptions settings;
  settings.input = layout_for(engine.model(), options.images);
  settings.target = layout_of(engine.model().outputs().front());
  settings.preparation = preparation_for(engine.model(), options.images);
  settings.masks = masks;
  settings.classes = options.classes;
  settings.ignore_label = options.ignore_label;
  if (options.classes.empty()) settings.class_map = engine.card.classes;
  settings.skip_unpaired = options.skip_unpaired;
  settings.cache_bytes = options.cache_bytes ? *options.cache_bytes : usual_cache_bytes(engine);
  settings.head = activation_of(engine.model());
  settings.task = loss.task;
  settings.weight_maps = options.weight_maps;
  settings.accept_guessed_pairs = options.guess_pairs;
  settings.ignore_geometry = options.ignore_geometry;
  return settings;
}

data::Dataset dataset_of(ItemPairs items, const data::DatasetOptions& options) {
  std::vector<data::Case> cases = data::cases_of(std::move(items.images), std::move(items.targets));
  if (!items.weights.empty() && items.weights.size() != cases.size())
    fail("there are {} images but {} maps of weights. Give one for each.", cases.size(), items.weights.size());
  for (size_t i = 0; i < items.weights.size(); ++i) cases[i].weight_map = std::move(items.weights[i]);
  return {std::move(cases), options};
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

void DataOpener::follow(const data::Dataset& first) {
  options_.class_map = first.class_map();
  options_.task = first.task();
  options_.cache = first.options().cache;
  options_.weight_maps.clear();  // They are the first set's.
}

OpenData DataOpener::open(const std::optional<HandedData>& handed, const std::filesystem::path& images,
                          const std::filesystem::path& targets, const NamedPaths& further) {
  const FurtherInputs inputs = find_further_inputs(engine_.model(), further, images_);
  options_.further = inputs.files;
  if (handed && std::holds_alternative<Iterable>(*handed))
    return open_iterable(std::get<Iterable>(*handed), inputs.shared);
  const ItemPairs* items = handed ? &std::get<ItemPairs>(*handed) : nullptr;
  data::Dataset pairs = handed ? dataset_of(*items, options_) : data::Dataset(images, targets, options_);
  for (const std::string& warning : pairs.warnings()) engine_.observer().warn(warning);
  follow(pairs);
  return {Examples{std::move(pairs), inputs.shared}};
}

// What holds of a single batch, such as a class that is absent, is not worth a warning.
OpenData DataOpener::open_iterable(const Iterable& iterable, const SharedInputs& shared) {
  const auto next_of = [iterable, shared](const DataOpener& opener, bool begins_pass) -> std::optional<Examples> {
    std::optional<ItemPairs> items = iterable.next();
    if (!items && !begins_pass) return std::nullopt;
    if (!items) {
      fail(
          "a pass over the batches gave none. A generator lasts for one pass: for more, give something that can be "
          "iterated again.");
    }
    return Examples{dataset_of(std::move(*items), opener.options_), shared};
  };
  const Examples first = *next_of(*this, true);
  follow(first.pairs);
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

std::pair<Examples, Examples> held_out_of(const Examples& all, const Recipe& recipe) {
  const ValidationOptions& validation = recipe.validation;
  const auto [training, held_out] =
      validation.folds ? all.pairs.fold(*validation.folds, validation.fold, recipe.load.seed)
                       : all.pairs.split(*validation.split, recipe.load.seed, !validation.splits_pages);
  return {{training, all.shared}, {held_out, all.shared}};
}

void settle_task(Loss& loss, const data::Dataset& data, Observer& observer) {
  constexpr const char* kTasks[] = {"classes that exclude each other", "independent labels", "values"};
  loss.task = data.task();
  loss.terms = loss.terms_for(data.options().target.channels);
  if (data.class_map()) observer.note(text("masks: {}", data.class_map()->describe()));
  std::vector<std::string> names = channel_names(data);
  const std::vector<double>& shares = data.survey().class_shares;
  if (names.size() + 1 == shares.size())
    names.insert(names.begin(), data.class_map() ? data.class_map()->name_of(0) : "background");
  Words parts;
  for (size_t i = 0; i < shares.size() && i < names.size(); ++i)
    parts.push_back(text("{} {:.3g}%", names[i], 100 * shares[i]));
  observer.note(text("task: {}{}; loss {}", kTasks[static_cast<size_t>(data.task())],
                     parts.empty() ? "" : text(" ({})", listing(parts, 32)), to_string(loss.terms)));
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
