// include/ortrain/ortrain.h, on the command line's own option declarations.
#include <sstream>
#include <utility>

#include "api/arrays.h"
#include "api/listener.h"
#include "cli/common_options.h"
#include "cli/option_file.h"
#include "jobs/evaluate.h"
#include "jobs/result_files.h"
#include "models/imported_model.h"
#include "runtime/error.h"
#include "training/feed/batch_stream.h"
#include "training/report/measures.h"

namespace ortrain {
namespace {

namespace fs = std::filesystem;

void declare_engine(Options& options, EngineArguments& engine) {
  engine.declare_model(options);
  engine.declare_repairs(options);
  engine.declare_execution(options);
}

[[noreturn]] void refuse_option(const std::string& name, const Options& declared) {
  Options of_models;
  EngineArguments unused;
  declare_engine(of_models, unused);
  if (of_models.find(name) != nullptr) fail("the option '{}' belongs to the model: give it when you load that.", name);
  fail("there is no option '{}' here.{}", name, declared.suggestion_for(name));
}

Arguments arguments_of(const api::Options& given, const Options& declared) {
  Arguments arguments;
  for (const auto& [name, value] : given) {
    const Option* option = declared.find(name);
    if (option == nullptr) refuse_option(name, declared);
    std::vector<std::string>& words = arguments[option->name];
    if (words.empty() || option->is_repeatable) {
      words.push_back(value);
    } else {
      words.back() += (option->placeholder == "HxW" ? "x" : ",") + value;
    }
  }
  return arguments;
}

void take(const api::Options& given, const Options& declared) { declared.apply(arguments_of(given, declared)); }

// Gives what the command prints with --json. Options in `given` replace those of the same name in `base`.
std::string run_quietly(Command& command, const api::Options& base, const api::Options& given) {
  Options options;
  command.declare(options);
  Arguments arguments = arguments_of(given, options);
  arguments.merge(arguments_of(base, options));
  options.apply(arguments);
  std::ostringstream out;
  std::ostringstream notes;
  Console console({out, notes}, true);
  command.run({console, options, arguments});
  return out.str();
}

// Opens the data of one call, and reads all later masks as it read the first.
class DataOpener {
 public:
  DataOpener(Engine& engine, const DataOptions& data, const Loss& loss, NamedPaths further,
             std::vector<std::string>& class_names)
      : engine_(engine),
        settings_(dataset_options(engine, data, loss)),
        further_(std::move(further)),
        class_names_(class_names) {}

  Examples open(api::Pairs pairs, bool quiet = false) {
    const auto* images = std::get_if<fs::path>(&pairs.images);
    const auto* targets = std::get_if<fs::path>(&pairs.targets);
    Examples examples = images != nullptr && targets != nullptr
                            ? open_examples(engine_, *images, *targets, further_, settings_)
                            : pair_by_position(std::move(pairs), quiet);
    if (!std::exchange(has_opened_, true)) {
      settings_.class_map = examples.pairs.class_map();
      if (settings_.masks) class_names_ = channel_names(examples.pairs);
    }
    return examples;
  }

  // What holds of a single batch, such as a class that is absent, is not worth a warning.
  BatchStream stream(api::Source source) {
    return [this, next = std::get<api::Batches>(std::move(source))]() -> std::optional<Examples> {
      std::optional<api::Pairs> pairs = next();
      return pairs ? std::optional(open(std::move(*pairs), true)) : std::nullopt;
    };
  }

  std::function<Scores()> scorer(api::Source source, const Objective& objective, std::optional<int64_t> batch) {
    if (auto* pairs = std::get_if<api::Pairs>(&source)) {
      return [evaluator = std::make_shared<Evaluator>(engine_, open(std::move(*pairs)), objective, batch, true)] {
        return evaluator->run();
      };
    }
    return
        [this, objective, batches = stream(std::move(source))] { return evaluate_stream(engine_, batches, objective); };
  }

 private:
  Examples pair_by_position(api::Pairs pairs, bool quiet) {
    Examples examples{data::Dataset(open_data(std::move(pairs.images), settings_.input, "images"),
                                    open_data(std::move(pairs.targets), settings_.target, "targets"), settings_)};
    for (const std::string& warning : examples.pairs.warnings()) {
      if (!quiet) engine_.observer().warn(warning);
    }
    examples.further =
        open_further_inputs(engine_.model(), further_, std::vector<std::string>(examples.pairs.size()), {});
    return examples;
  }

  Engine& engine_;
  data::DatasetOptions settings_;
  NamedPaths further_;
  std::vector<std::string>& class_names_;
  bool has_opened_ = false;
};

std::vector<EpochRecord> fit_pairs(Engine& engine, DataOpener& opener, api::Pairs training,
                                   std::optional<api::Source> validation, const TrainArguments& arguments) {
  if (validation && !std::holds_alternative<api::Pairs>(*validation)) {
    fail("validation by batches goes with training by batches. Give paths or arrays for both, or batches for both.");
  }
  Examples examples = opener.open(std::move(training));
  std::optional<Examples> checked;
  if (validation) checked = opener.open(std::get<api::Pairs>(std::move(*validation)));
  if (arguments.validation_split)
    std::tie(examples, checked) = examples.split(*arguments.validation_split, arguments.train.seed);
  return train(engine, examples, checked, arguments.train).history;
}

// Names the data as the command line would, as far as they are files.
void add_paths(Arguments& arguments, const api::Source& source, const std::string& prefix) {
  const auto* pairs = std::get_if<api::Pairs>(&source);
  if (pairs == nullptr) return;
  if (const auto* path = std::get_if<fs::path>(&pairs->images)) arguments[prefix + "images"] = {path->string()};
  if (const auto* path = std::get_if<fs::path>(&pairs->targets)) arguments[prefix + "masks"] = {path->string()};
}

void refuse_for_batches(const api::Options& options) {
  constexpr std::string_view kNeedAllData[] = {"out",        "resume", "overwrite", "checkpoint-every", "batch",
                                               "accumulate", "crop",   "augment",   "val-split"};
  for (const auto& [name, value] : options) {
    if (std::ranges::count(kNeedAllData, name) > 0)
      fail("the option '{}' needs paths or arrays, and not batches from an iterable.", name);
  }
}

}  // namespace

class api::Model::State {
 public:
  // Runs one public call with its callbacks, and leaves no run in flight.
  void during(const Callbacks& callbacks, const std::function<void()>& work) {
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

  const AxisOrder& order_of(const std::string& weight) const {
    return engine->model().imported().roles.at(weight).order;
  }

  Options options;  // With the model's file.
  EngineArguments arguments;
  Listener listener;
  std::optional<Engine> engine;

 private:
  void abandon_runs() {
    try {
      if (engine) engine->session().wait_for_all();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the first failure is the one to report.
    }
  }
};

api::Model::Model(const fs::path& file, const Options& options, const Callbacks& callbacks)
    : state_(std::make_unique<State>()) {
  state_->options = options;
  state_->options.emplace_back("model", file.string());
  ortrain::Options declared;
  declare_engine(declared, state_->arguments);
  take(state_->options, declared);
  state_->options.back().second = absolute(file).string();
  const EngineArguments& arguments = state_->arguments;
  state_->during(callbacks, [&] {
    state_->engine.emplace(arguments.model, arguments.load, arguments.execution, state_->listener);
  });
}

api::Model::~Model() = default;
api::Model::Model(Model&& other) noexcept = default;
api::Model& api::Model::operator=(Model&& other) noexcept = default;

std::vector<api::Metrics> api::Model::fit(Source training, std::optional<Source> validation, const Options& options,
                                          const Callbacks& callbacks) {
  TrainArguments arguments;
  ortrain::Options declared;
  arguments.declare(declared);
  declared.value("out", "DIR", "", arguments.train.out);
  // The run's folder is one of `ortrain train`: either may resume what the other began.
  const std::unique_ptr<Command> command = make_train_command();
  ortrain::Options of_command;
  command->declare(of_command);
  Arguments given = arguments_of(options, declared);
  command->complete(given, of_command);
  declared.apply(given);
  arguments.settle(validation.has_value(), state_->arguments.load.seed);

  given.merge(arguments_of(state_->options, of_command));
  add_paths(given, training, "");
  if (validation) add_paths(given, *validation, "val-");
  arguments.train.option_file = [&](const RunStart& start) { return option_file_of(start, of_command, given); };
  if (!arguments.train.out.empty())
    require_inputs_safe(arguments.train.out, arguments.train.earlier, {state_->arguments.model});

  std::vector<Metrics> history;
  state_->during(callbacks, [&] {
    Engine& engine = *state_->engine;
    std::vector<std::string>& class_names = state_->listener.call.class_names;
    DataOpener opener(engine, arguments.data, arguments.train.objective.loss, arguments.further, class_names);
    std::vector<EpochRecord> epochs;
    if (auto* pairs = std::get_if<Pairs>(&training)) {
      epochs = fit_pairs(engine, opener, std::move(*pairs), std::move(validation), arguments);
    } else {
      refuse_for_batches(options);
      const auto validate = validation ? opener.scorer(std::move(*validation), arguments.train.objective, {}) : nullptr;
      epochs = train_on_stream(engine, opener.stream(std::move(training)), validate, arguments.train);
    }
    for (const EpochRecord& epoch : epochs) history.push_back(metrics_of(epoch, class_names));
  });
  return history;
}

api::Metrics api::Model::evaluate(Source data, const Options& options, const Callbacks& callbacks) {
  DataOptions settings;
  Objective objective;
  NamedPaths further;
  std::optional<int64_t> batch;
  ortrain::Options declared;
  declare_data(declared, settings);
  declare_objective(declared, objective);
  declare_further_inputs(declared, further);
  declare_batch(declared, batch);
  take(options, declared);

  Metrics metrics;
  state_->during(callbacks, [&] {
    if (objective.loss.terms.empty()) objective.loss.terms = remembered_loss(*state_->engine).terms;
    std::vector<std::string> class_names;
    DataOpener opener(*state_->engine, settings, objective.loss, further, class_names);
    const Scores scores = opener.scorer(std::move(data), objective, batch)();
    metrics["samples"] = static_cast<double>(scores.samples);
    for (const auto& [name, value] : measures_of(scores, class_names)) metrics[name] = value;
  });
  return metrics;
}

api::Array api::Model::predict(Data images, const Options& options, const Callbacks& callbacks) {
  PredictOptions settings;
  data::Rendering rendering = data::Rendering::values;
  ortrain::Options declared;
  declare_prediction(declared, settings);
  declared.parsed("write", "WHAT", "", rendering, parse_rendering);
  take(options, declared);
  if (rendering == data::Rendering::mask)
    fail("an array holds values or probabilities. Threshold those, or predict masks into files.");
  settings.probabilities = rendering == data::Rendering::probabilities;

  Array result;
  state_->during(callbacks, [&] {
    const ortrain::Model& model = state_->engine->model();
    const data::ImageSet items = open_data(std::move(images), layout_of(model.inputs().front()), "images");
    settings.cover_images = !items.front().is_tensor;
    ArrayDestination destination(model.outputs().front(), std::ssize(items));
    ortrain::predict(*state_->engine, items, settings, destination);
    result = destination.result();
  });
  return result;
}

int64_t api::Model::predict_to(const fs::path& images, const fs::path& out, const Options& options,
                               const Callbacks& callbacks) {
  PredictOptions settings;
  FileOptions files{.out = out};
  ortrain::Options declared;
  declare_prediction(declared, settings);
  declare_result_files(declared, files);
  take(options, declared);
  files.other_inputs = {state_->arguments.model};
  int64_t samples = 0;
  state_->during(callbacks, [&] { samples = predict_files(*state_->engine, {images}, settings, files); });
  return samples;
}

std::string api::Model::profile(const Options& options) const {
  return run_quietly(*make_profile_command(), state_->options, options);
}

std::map<std::string, api::Array> api::Model::weights() {
  std::map<std::string, Array> arrays;
  for (const std::string& name : state_->engine->model().variable_names()) {
    arrays[name] =
        to_array(state_->engine->session().variable(name).transposed(inverse_permutation(state_->order_of(name))));
  }
  return arrays;
}

void api::Model::set_weights(const std::map<std::string, Array>& weights) {
  const ortrain::Model& model = state_->engine->model();
  const std::vector<std::string> names = model.variable_names();
  NamedTensors tensors;
  for (const auto& [name, array] : weights) {
    if (std::ranges::count(names, name) == 0) fail("the model has no weight '{}'. weights() gives their names.", name);
    const Shape& shape = model.imported().onnx.graph.initializers.at(name).shape;
    if (array.shape != shape)
      fail("the weight '{}' has shape {}, and not {}.", name, to_string(shape), to_string(array.shape));
    tensors[name] = to_tensor(array, name).transposed(state_->order_of(name));
  }
  for (auto& [name, tensor] : tensors) state_->engine->session().set_variable(name, std::move(tensor));
}

void api::Model::save(const fs::path& file) { state_->engine->save(file); }

void api::new_unet(const fs::path& file, const Options& options) {
  run_quietly(*make_new_unet_command(), {{"out", file.string()}}, options);
}

std::string api::version() { return ORTRAIN_VERSION; }

}  // namespace ortrain
