// include/ortrain/ortrain.h, on the jobs that the command line runs too.
#include <unistd.h>

#include <algorithm>
#include <utility>

#include "api/arrays.h"
#include "api/listener.h"
#include "jobs/job.h"
#include "models/imported_model.h"
#include "runtime/error.h"

namespace ortrain {
namespace {

namespace fs = std::filesystem;

constexpr const char* kBelongsToModel = "belongs to the model: give it when you load that";

void refuse_any(const Settings& settings, const char* reason) {
  if (!settings.empty()) fail("the option --{} {}.", settings.begin()->first, reason);
}

// A name that is repeated makes a list, or repeats an option that may be.
Settings settings_for(Command command, const api::Options& given) {
  Recipe unused(command);
  const Options options = options_of(unused);
  Settings settings;
  for (const auto& [name, value] : given) {
    const Option* option = options.find(name);
    if (option == nullptr) refuse_any(having(Option::kOfModel, kTrain, {{name, {}}}), kBelongsToModel);
    if (option == nullptr) fail("there is no option --{} here.{}", name, options.suggestion_for(name));
    Words& words = settings[option->name];
    if (words.empty() || option->is(Option::kRepeatable)) {
      words.push_back(value);
    } else {
      words.back() += "," + value;
    }
  }
  return settings;
}

// Names the data as the command line would, as far as they are files.
void name_data(Settings& settings, const api::Source& source, const std::string& prefix) {
  const auto* pairs = std::get_if<api::Pairs>(&source);
  const auto name = [](const api::Data& data) {
    return std::holds_alternative<fs::path>(data) ? Words{std::get<fs::path>(data)} : Words{};
  };
  settings[prefix + "images"] = pairs != nullptr ? name(pairs->images) : Words{};
  settings[prefix + "masks"] = pairs != nullptr ? name(pairs->targets) : Words{};
}

data::Layout image_layout(const Recipe& recipe, const Engine& engine) {
  return layout_for(engine.model(), with_card(recipe, engine.card).data.images);
}

// Nothing for two paths, which are paired by name as on the command line.
std::optional<HandedData> handed(const api::Source& source, const Recipe& recipe, const Engine& engine) {
  const auto* whole = std::get_if<api::Pairs>(&source);
  const auto is_path = [](const api::Data& data) { return std::holds_alternative<fs::path>(data); };
  if (whole != nullptr && is_path(whole->images) && is_path(whole->targets) && !whole->weights) return std::nullopt;
  const data::Layout images = image_layout(recipe, engine);
  data::Layout targets = layout_of(engine.model().outputs().front());
  targets.axes = images.axes;
  const auto open = [images, targets](const api::Pairs& pairs) {
    data::ImageSet inputs = open_data(pairs.images, images, "images");
    ItemPairs items{std::move(inputs), open_data(pairs.targets, targets, "targets")};
    data::Layout one_channel = targets;
    one_channel.channels = 1;
    if (pairs.weights) items.weights = open_data(*pairs.weights, one_channel, "weights");
    return items;
  };
  if (whole != nullptr) return open(*whole);
  const auto* counted = std::get_if<api::CountedBatches>(&source);
  const auto next = [open, batches = counted != nullptr ? counted->next : std::get<api::Batches>(source)] {
    const std::optional<api::Pairs> pairs = batches();
    return pairs ? std::optional(open(*pairs)) : std::nullopt;
  };
  return Iterable{next, counted != nullptr && counted->count > 0 ? std::optional(counted->count) : std::nullopt};
}

api::Metrics metrics_of(const Answer& answer) {
  api::Metrics metrics;
  for (const auto& [name, value] : answer.measures) metrics[name] = value;
  return metrics;
}

}  // namespace

class api::Model::State {
 public:
  State() = default;
  State(const State&) = delete;
  State& operator=(const State&) = delete;

  ~State() {
    // Its threads are in the parent, and would never be joined.
    if (getpid() != owner_) std::ignore = engine_.release();
  }

  Engine& engine() {
    if (getpid() != owner_)
      fail("this model was loaded before a fork, and its devices stay with the parent. Load it again in this process.");
    return *engine_;
  }

  // Nothing changes if that fails.
  void open(const Recipe& recipe) {
    engine_ = std::make_unique<Engine>(recipe, listener);
    opened_with_ = having(Option::kOfModel, kTrain, recipe.given);
    opened_with_["model"] = {absolute(recipe.model)};
  }

  // `settings`, with those that the model was opened with as far as the command has them.
  Settings with_own(Command command, Settings settings) const {
    settings.merge(having(Option::kOfModel, command, opened_with_));
    return settings;
  }

  Settings settings_of_call(Command command, const api::Options& options) const {
    const Settings settings = settings_for(command, options);
    refuse_any(having(Option::kOfModel, kTrain, settings), kBelongsToModel);
    return with_own(command, settings);
  }

  // A run that is resumed may bring options of the model's, such as what is frozen.
  void follow(const Recipe& recipe) {
    const auto of_model = [](const Recipe& any) { return having(Option::kOfModel, kTrain, settings_of(any)); };
    if (recipe.resume && of_model(recipe) != of_model(recipe_of(kTrain, opened_with_))) open(recipe);
  }

  Answer run(const Recipe& recipe, Handover handover = {}) {
    const std::unique_ptr<Job> job = prepare(recipe, engine(), std::move(handover));
    return perform(recipe, *job);
  }

  // Runs one public call with its callbacks, and leaves no run in flight.
  void during(const Callbacks& callbacks, const std::function<void()>& work) {
    if (engine_) engine();
    Listener::Call outer = std::exchange(listener.call, {callbacks});
    try {
      work();
    } catch (...) {
      if (!listener.call.thrown) listener.call.thrown = std::current_exception();
      abandon_runs();
    }
    if (const std::exception_ptr thrown = std::exchange(listener.call, std::move(outer)).thrown)
      std::rethrow_exception(thrown);
  }

  const AxisOrder& order_of(const std::string& weight) { return engine().model().imported().roles.at(weight).order; }

  Listener listener;

 private:
  void abandon_runs() {
    try {
      if (engine_) engine_->session().wait_for_all();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the first failure is the one to report.
    }
  }

  pid_t owner_ = getpid();
  Settings opened_with_;
  std::unique_ptr<Engine> engine_;
};

api::Model::Model(const fs::path& file, const Options& options, const Callbacks& callbacks)
    : state_(std::make_unique<State>()) {
  Settings settings = settings_for(kTrain, options);
  Settings of_calls = settings;
  for (const auto& [name, words] : having(Option::kOfModel, kTrain, settings)) of_calls.erase(name);
  refuse_any(of_calls, "belongs to a call, such as fit: give it there");
  settings["model"] = {file};
  state_->during(callbacks, [&] { state_->open(recipe_of(kTrain, settings)); });
}

api::Model::~Model() = default;
api::Model::Model(Model&& other) noexcept = default;
api::Model& api::Model::operator=(Model&& other) noexcept = default;

std::vector<api::Metrics> api::Model::fit(Source training, std::optional<Source> validation, const Options& options,
                                          const Callbacks& callbacks) {
  Settings settings = state_->settings_of_call(kTrain, options);
  if (!std::holds_alternative<Pairs>(training))
    refuse_any(having(Option::kOfFiles, kTrain, settings), "needs paths or arrays, and not batches from an iterable");
  name_data(settings, training, "");
  if (validation) name_data(settings, *validation, "val-");
  std::vector<Metrics> history;
  state_->during(callbacks, [&] {
    const Recipe recipe = resolve(kTrain, settings);
    state_->follow(recipe);
    Handover handover{handed(std::exchange(training, {}), recipe, state_->engine())};
    if (validation) handover.validation = handed(*std::exchange(validation, {}), recipe, state_->engine());
    const Answer answer = state_->run(recipe, std::move(handover));
    history = recipe.dry_run ? std::vector{metrics_of(answer)} : state_->listener.call.history;
  });
  return history;
}

api::Metrics api::Model::evaluate(Source data, const Options& options, const Callbacks& callbacks) {
  Settings settings = state_->settings_of_call(kEval, options);
  name_data(settings, data, "");
  Answer answer;
  state_->during(callbacks, [&] {
    const Recipe recipe = resolve(kEval, settings);
    answer = state_->run(recipe, {handed(std::exchange(data, {}), recipe, state_->engine())});
  });
  return metrics_of(answer);
}

api::Array api::Model::predict(Data images, const Options& options, const Callbacks& callbacks) {
  const Recipe recipe = resolve(kInfer, state_->settings_of_call(kInfer, options));
  if (!recipe.out.empty() || recipe.results.overlay || recipe.dry_run)
    fail("--out, --overlay and --dry-run are for predictions into files. Use predict_to.");
  Array result;
  state_->during(callbacks, [&] {
    const ortrain::Model& model = state_->engine().model();
    ArrayDestination destination(model.outputs().front());
    state_->run(recipe,
                {.items = open_data(std::exchange(images, {}), image_layout(recipe, state_->engine()), "images"),
                 .destination = &destination});
    if (state_->engine().leads()) result = destination.result();
  });
  return result;
}

int64_t api::Model::predict_to(const fs::path& images, const fs::path& out, const Options& options,
                               const Callbacks& callbacks) {
  return predict_to(std::vector{images}, out, options, callbacks);
}

int64_t api::Model::predict_to(const std::vector<fs::path>& images, const fs::path& out, const Options& options,
                               const Callbacks& callbacks) {
  if (images.empty()) fail("the list of images is empty.");
  Settings settings = state_->settings_of_call(kInfer, options);
  settings["inputs"] = {images.begin(), images.end()};
  settings["out"] = {out};
  Answer answer;
  state_->during(callbacks, [&] { answer = state_->run(resolve(kInfer, settings)); });
  return static_cast<int64_t>(metrics_of(answer)["samples"]);
}

api::Metrics api::Model::optimize(const fs::path& start, const fs::path& out, const Options& options,
                                  const Callbacks& callbacks) {
  Settings settings = state_->settings_of_call(kOptimize, options);
  settings["start"] = {start};
  settings["out"] = {out};
  Answer answer;
  state_->during(callbacks, [&] { answer = state_->run(resolve(kOptimize, settings)); });
  return metrics_of(answer);
}

std::string api::Model::profile(const Options& options) const {
  Observer deaf;
  return perform(resolve(kProfile, state_->with_own(kProfile, settings_for(kProfile, options))), deaf).json;
}

std::string api::Model::inspect(const Options& options) const {
  Settings settings = state_->with_own(kInspect, settings_for(kInspect, options));
  settings["json"] = {"true"};
  Observer deaf;
  return perform(resolve(kInspect, settings), deaf).json;
}

std::map<std::string, api::Array> api::Model::weights() {
  std::map<std::string, Array> arrays;
  for (const std::string& name : state_->engine().model().variable_names()) {
    arrays[name] =
        to_array(state_->engine().session().variable(name).transposed(inverse_permutation(state_->order_of(name))));
  }
  return arrays;
}

void api::Model::set_weights(const std::map<std::string, Array>& weights) {
  const ortrain::Model& model = state_->engine().model();
  const std::vector<std::string> names = model.variable_names();
  NamedTensors tensors;
  for (const auto& [name, array] : weights) {
    if (std::ranges::count(names, name) == 0) fail("the model has no weight '{}'. weights() gives their names.", name);
    const Shape& shape = model.imported().onnx.graph.initializers.at(name).shape;
    if (array.shape != shape)
      fail("the weight '{}' has shape {}, and not {}.", name, to_string(shape), to_string(array.shape));
    tensors[name] = to_tensor(array, name).transposed(state_->order_of(name));
  }
  for (auto& [name, tensor] : tensors) state_->engine().session().set_variable(name, std::move(tensor));
}

void api::Model::save(const fs::path& file) { state_->engine().save(file); }

void api::new_unet(const fs::path& file, const Options& options) {
  Settings settings = settings_for(kNewUNet, options);
  settings["out"] = {file};
  Observer deaf;
  perform(resolve(kNewUNet, settings), deaf);
}

std::string api::version() { return ORTRAIN_VERSION; }

}  // namespace ortrain
