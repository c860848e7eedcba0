#include "cli/common_options.h"

#include "runtime/error.h"
#include "runtime/units.h"
#include "training/feed/batch.h"

namespace ortrain {
namespace {

using Word = const std::string&;

void declare_placement(Options& options, PlanOptions& plan) {
  options
      .parsed("strategy", "NAME",
              "How devices share the work: data (by samples), spatial (by rows), grid (both), layers, or auto",
              plan.strategy, parse_strategy)
      .by_default("auto");
  options.custom("memory", "SIZE[,SIZE]",
                 "The most that each device's arena may take, such as 11GiB; by default 90% of the device",
                 [&plan](Word list) {
                   for (Word size : split_list(list)) plan.memory.push_back(parse_bytes(size));
                 });
  options.custom("host-memory", "SIZE", "The most host memory for tensors that do not fit a GPU; the rest go to disk",
                 [&plan](Word size) { plan.host_memory = parse_bytes(size); });
  options
      .custom("place", "GLOB=DEVICE", "Pin layers and variables to a device; may be repeated",
              [&plan](Word word) {
                const auto [glob, device] = parse_assignment(word);
                plan.pins.push_back({glob, device});
              })
      .repeatable();
  options
      .custom("colocate", "GLOB,GLOB", "Keep layers and variables on one device; may be repeated",
              [&plan](Word list) { plan.colocations.push_back(split_list(list)); })
      .repeatable();
}

void declare_names(Options& options, const std::string& name, const std::string& placeholder, const std::string& help,
                   std::vector<std::string>& names) {
  options.custom(name, placeholder, help + "; may be repeated", [&names](Word word) { names.push_back(word); })
      .repeatable();
}

}  // namespace

void EngineArguments::declare_model(Options& options) {
  options.value("model", "MODEL", "An ONNX file", model).positional();
  options.group("Model");
  declare_names(options, "output", "NAME", "Use this output of the model, and not its first", load.outputs);
  options.value("seed", "N", "Of every random draw", load.seed);
}

void EngineArguments::declare_repairs(Options& options) {
  options.group("Model");
  declare_names(options, "freeze", "GLOB", "Do not train the tensors with such names", load.freeze);
  declare_names(options, "unfreeze", "GLOB", "Train the tensors with such names after all", load.unfreeze);
  options.flag("restore-biases", "Give a bias to each convolution whose zero bias the exporter dropped",
               load.restore_biases);
  options.value("bn-momentum", "M",
                "The share of BatchNorm's stored statistics that a step keeps (PyTorch's 0.1 is 0.9 here)",
                load.bn_momentum);
  options.value("dropout", "P", "Put dropout of this rate after each block", load.dropout);
  options.flag("reinitialize", "Begin from fresh random weights", load.reinitialize);
}

void EngineArguments::declare_execution(Options& options) {
  options.group("Devices and memory");
  options.value("devices", "LIST", "Such as cuda:0,cuda:1 or cpu:0,cpu:1; by default every GPU, else the CPU",
                execution.devices);
  declare_placement(options, execution.plan);
  options.flag("log-placement", "Say where every weight, optimiser slot and moving statistic lives",
               execution.log_placement);
  options.value("spill-dir", "DIR", "Where tensors wait on disk; by default $TMPDIR, else /var/tmp",
                execution.spill_directory);
  options.parsed("precision", "NAME", "fp32, tf32, bf16 or fp16; by default fp32, or tf32 on a GPU that has it",
                 execution.precision, parse_precision);
  options
      .custom("algorithm", "NAME", "auto, or direct to rule out Winograd and FFT convolutions",
              [this](Word name) {
                if (name != "auto" && name != "direct") fail("--algorithm takes auto or direct, not '{}'.", name);
                execution.direct_convolutions = name == "direct";
              })
      .by_default("auto");
  options.flag("autotune", "Time the library's algorithms, and keep the fastest", execution.autotune);
  options.value("threads", "N", "For all CPU devices together; 0 for every core", execution.threads);
}

std::unique_ptr<Engine> EngineArguments::open(Console& console) const {
  auto engine = std::make_unique<Engine>(model, load, execution, console);
  if (!engine->leads()) console.mute();
  return engine;
}

void TrainArguments::declare(Options& options) {
  options.group("Data");
  declare_further_inputs(options, further);
  declare_batch(options, train.batch);
  options.size("crop", "Train on random crops of this size", crop);
  options.custom("augment", "LIST", std::string(data::Augmentation::help()),
                 [this](const std::string& list) { train.augmentation = data::Augmentation::parse(list); });
  declare_data(options, data);
  options.group("Validation");
  options.value("val-split", "SHARE", "Or: validate on this share of the training data, such as 0.2", validation_split);
  options.value("val-every", "EPOCHS", "How often", train.validate_every);
  options.value("patience", "EPOCHS", "Stop when the validation loss has not improved for so long; 0 never does",
                train.patience);
  options.group("Run");
  options.value("epochs", "N", text("Passes over the data; by default {}", kDefaultEpochs), train.epochs);
  options.value("steps", "N", "Or: updates", train.steps);
  options.value("checkpoint-every", "STEPS", "0 for every five minutes", train.checkpoint_every);
  options.flag("resume", "Go on from --out, or begin if nothing is there", resume).unrecorded();
  options.flag("overwrite", "Replace the run in --out", overwrite).unrecorded();
  declare_objective(options, train.objective);
  declare_optimizer(options, train.optimizer);
  options.value("lr", "RATE", "The learning rate", train.schedule.rate);
  declare_schedule(options, train.schedule, "EPOCHS");
  options.value("accumulate", "N", "Batches whose gradients make one step", train.optimizer.accumulate);
  options.group("Model");
  options.flag("freeze-bn", "BatchNorm uses and keeps its stored statistics", train.freeze_bn);
  options.flag("no-dropout", "Turn all dropout off", train.dropout, false);
}

void TrainArguments::settle(bool has_validation_data, uint64_t seed) {
  if (resume && overwrite) throw UsageError("give --resume or --overwrite, not both.");
  if (validation_split && has_validation_data) throw UsageError("give --val-split or --val-images, not both.");
  if (validation_split && !(*validation_split > 0 && *validation_split < 1))
    fail("--val-split must be above 0 and below 1.");
  if (resume) train.earlier = Earlier::resume;
  if (overwrite) train.earlier = Earlier::overwrite;
  train.augmentation.crop = crop;
  train.seed = seed;
  validate(train, validation_split || has_validation_data);
}

void declare_prediction(Options& options, PredictOptions& predict) {
  declare_further_inputs(options, predict.further_inputs);
  declare_batch(options, predict.batch);
  declare_images(options, predict.images);
  options.value("overlap", "SHARE", "Of neighbouring windows, if the model's size is baked in", predict.overlap);
}

void declare_result_files(Options& options, FileOptions& files) {
  options.parsed("write", "WHAT",
                 "masks, probabilities or values; by default masks, or values in a .npy file or from a model that was "
                 "trained with mse or l1",
                 files.rendering, parse_rendering);
  options.value("threshold", "P", "The probability above which one channel means foreground", files.threshold)
      .by_default("0.5");
  options.flag("overlay", "Also write NAME_overlay.png: the classes in colour over the image", files.overlay);
}

void declare_images(Options& options, ImageOptions& images) {
  options.size("resize", "Resize every image first", images.resize);
  options.value("mean", "LIST", "Subtracted from images scaled to 0..1; by default what the model was trained with",
                images.mean);
  options.value("std", "LIST", "What they are then divided by; likewise", images.std);
  options.value("replace-nan", "VALUE", "Stands in for pixels that are not finite, which are otherwise an error",
                images.replace_nan);
}

void declare_named_paths(Options& options, const std::string& name, const std::string& help, NamedPaths& paths) {
  options
      .custom(name, "NAME=PATH", help,
              [&paths](Word word) {
                const auto [input, path] = parse_assignment(word);
                paths[input] = path;
              })
      .repeatable()
      .path();
}

void declare_further_inputs(Options& options, NamedPaths& paths) {
  declare_named_paths(options, "input", "The data of a further input of the model; may be repeated", paths);
}

void declare_batch(Options& options, std::optional<int64_t>& batch) {
  options.value("batch", "N", "Samples at once, over all devices together", batch)
      .by_default(text("{}", kDefaultBatch));
}

void declare_data(Options& options, DataOptions& data) {
  declare_images(options, data.images);
  options.value("classes", "LIST",
                "The mask value of each class, such as 0,127,255 or sky=#0000ff,land=*; by default found out",
                data.classes);
  options.value("ignore-label", "LIST", "Mask values that do not count", data.ignore_label);
  options.flag("skip-unpaired", "Leave out files that have no partner", data.skip_unpaired);
  options.custom("cache", "SIZE", "Memory for decoded images; the rest are decoded again each epoch",
                 [&data](Word size) { data.cache_bytes = parse_bytes(size); });
}

void declare_objective(Options& options, Objective& objective) {
  const Condition with_classes{"loss", "a --loss for masks, such as bce, ce or dice",
                               [](Word sum) { return sum.empty() || Loss{parse_loss(sum)}.wants_classes(); }};
  const Condition focal{"loss", "--loss focal",
                        [](Word sum) { return !sum.empty() && Loss{parse_loss(sum)}.has(LossKind::focal); }};
  options.group("Loss");
  options.custom("loss", "SUM",
                 "bce, ce, dice, jaccard, focal, mse, l1, or a sum such as bce+0.5*dice; by default bce for one "
                 "channel and ce for more, but for eval and optimize what the model was trained with",
                 [&objective](Word sum) { objective.loss.terms = parse_loss(sum); });
  options
      .value("class-weights", "LIST", "One a class; for one channel, background and foreground",
             objective.loss.class_weights)
      .only_with(with_classes);
  options.value("focal-gamma", "G", "The focal loss's exponent", objective.loss.focal_gamma).only_with(focal);
  options.value("output-weights", "LIST", "Deep supervision: the loss's weight on each output, such as 1,0.5,0.25",
                objective.output_weights);
}

void declare_optimizer(Options& options, OptimizerOptions& optimizer) {
  const Condition adam = Condition::one_of("optimizer", {"adam", "adamw"});
  const Condition elementwise = Condition::one_of("optimizer", {"adam", "adamw", "sgd"});
  options.group("Optimizer");
  options.parsed("optimizer", "NAME", "adam, adamw or sgd; for `optimize` also lbfgs", optimizer.kind, parse_optimizer)
      .by_default("adam");
  options.value("momentum", "M", "Of sgd", optimizer.momentum).only_with(Condition::one_of("optimizer", {"sgd"}));
  options.value("beta1", "B", "Of adam and adamw", optimizer.beta1).only_with(adam);
  options.value("beta2", "B", "Likewise", optimizer.beta2).only_with(adam);
  options.value("epsilon", "E", "Likewise", optimizer.epsilon).only_with(adam);
  options.value("weight-decay", "W", "By default 0.01 for adamw, else 0", optimizer.weight_decay)
      .only_with(elementwise);
  options.value("clip-norm", "NORM", "Scale the gradients down to this L2 norm; 0 never does", optimizer.clip_norm)
      .only_with(elementwise);
}

void declare_schedule(Options& options, Schedule& schedule, const std::string& period) {
  options
      .parsed("schedule", "NAME", "Of the learning rate: constant, cosine, poly, step or plateau", schedule.kind,
              parse_schedule)
      .by_default("constant");
  options.value("warmup", "STEPS", "Raise the rate evenly over the first steps", schedule.warmup_steps);
  options.value("min-lr", "RATE", "The least that a schedule goes down to", schedule.least_rate)
      .only_with(Condition::one_of("schedule", {"cosine", "poly", "step", "plateau"}));
  options.value("lr-factor", "F", "What step and plateau multiply the rate by", schedule.factor)
      .only_with(Condition::one_of("schedule", {"step", "plateau"}));
  options.value("lr-every", period, "Between the cuts of step", schedule.every)
      .only_with(Condition::one_of("schedule", {"step"}));
  options.value("lr-patience", period, "Without improvement that plateau bears", schedule.patience)
      .only_with(Condition::one_of("schedule", {"plateau"}));
}

}  // namespace ortrain
