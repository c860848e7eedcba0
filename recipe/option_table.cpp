// The one table of options. The help, option files, keywords, resuming, model cards and the ranks' agreement are all
// loops over it.
#include <algorithm>

#include "data/sampling/augment.h"
#include "recipe/recipe.h"
#include "runtime/error.h"
#include "runtime/units.h"

namespace ortrain {

// For Options::repeated().
void parse_value(const std::string& word, Pin& pin) { std::tie(pin.glob, pin.device) = parse_assignment(word); }
std::string print_value(const Pin& pin) { return pin.glob + "=" + pin.device; }

void parse_value(const std::string& word, RateScale& scale) {
  const auto [glob, factor] = parse_assignment(word);
  scale.glob = glob;
  parse_value(factor, scale.factor);
}
std::string print_value(const RateScale& scale) { return scale.glob + "=" + print_value(scale.factor); }

namespace {

using enum Option::Trait;
using Word = const std::string&;

constexpr unsigned kScoring = kTrain | kEval | kOptimize;
constexpr unsigned kReading = kScoring | kInfer;
constexpr unsigned kStudying = kProfile | kInspect;
constexpr unsigned kModelled = kReading | kStudying;
constexpr unsigned kEveryCommand = ~0U;

void add_model(Options& table, Recipe& recipe) {
  LoadOptions& load = recipe.load;
  table.group("Model", kModelled | kExport, kOfModel);
  table.value("model", "MODEL", "An ONNX file", recipe.model).with(kPositional | kRequired | kRead);
  table.repeated("output", "NAME", "Use this output of the model, and not its first; may be repeated", load.outputs);
  table.value("seed", "N", "Of every random draw", load.seed).with(kFixed);

  table.group("Model", kTrain | kStudying, kOfModel);
  table.repeated("freeze", "GLOB", "Do not train the tensors with such names; may be repeated", load.freeze);
  table.repeated("unfreeze", "GLOB", "Train the tensors with such names after all; may be repeated", load.unfreeze);
  table.flag("restore-biases", "Give a bias to each convolution whose zero bias the exporter dropped",
             load.restore_biases);
  table.value("bn-momentum", "M",
              "The share of BatchNorm's stored statistics that a step keeps (PyTorch's 0.1 is 0.9 here)",
              load.bn_momentum);
  table.value("dropout", "P", "Put dropout of this rate after each block", load.dropout);
  table.flag("reinitialize", "Begin from fresh random weights", load.reinitialize);

  table.group("Model", kTrain | kProfile);
  table.flag("freeze-bn", "BatchNorm uses and keeps its stored statistics", recipe.mode.batch_statistics, false);
  table.flag("no-dropout", "Turn all dropout off", recipe.mode.dropout, false);
  table.group("Model", kEval | kOptimize);
  table.flag("freeze-bn", "Has no effect: the stored statistics are always used", recipe.ignored);
  table.flag("no-dropout", "Has no effect: nothing is ever dropped", recipe.ignored);
}

void add_files(Options& table, Recipe& recipe) {
  table.group("Data", kTrain | kEval, kRequired | kRead);
  table.value("images", "PATH", "A folder, an image, a multi-page TIFF or a .npy file", recipe.images);
  table.value("masks", "PATH", "What the model should give for them, paired by name", recipe.masks).also("targets");
  table.group("Data", kInfer, kPositional | kRequired | kRead | kPath | kLocal);
  table.repeated("inputs", "INPUT", "Folders, images, multi-page TIFFs or .npy files", recipe.inputs);
  table.group("Data", kOptimize, kRead);
  table.value("start", "INPUT", "The image or .npy file to begin from", recipe.images).with(kPositional | kRequired);
  table
      .value("targets", "PATH", "What the output should be; without it the model's scalar output is minimised",
             recipe.masks)
      .also("masks");
  table.group("Data", kOptimize);
  table.value("batch", "N", "Has no effect: all samples descend together", recipe.batch);

  table.group("Data", kReading);
  table.named_paths("input", "The data of a further input of the model; may be repeated", recipe.further);
  table.group("Data", kModelled & ~kOptimize, kOfFiles);
  table.value("batch", "N", "Samples at once, over all devices together", recipe.batch);
}

void add_preparation(Options& table, Recipe& recipe) {
  ImageOptions& images = recipe.data.images;
  table.group("Preparation (by default the model's own; none takes one away)", kReading | kExport, kKept);
  table
      .checked("bands", "LIST", "Which of the files' channels to read, counting from 1, such as 4,3,2", images.bands,
               data::parse_bands)
      .with(kFixed);
  table
      .checked("axes", "ORDER",
               "In which the model takes a file's axes: zyx, xyz as MONAI does, or tyx for time as depth", images.axes,
               data::parse_axis_order)
      .with(kFixed);
  table
      .checked("normalize", "HOW",
               "For each image and channel: zscore, percentile=1:99, window=50:450 of stored values, scaled to "
               "0..1, or stored for no scaling",
               images.normalize, data::Normalisation::parse)
      .with(kFixed);
  table.size("resize", "Resize every image first", images.resize).with(kFixed);
  table
      .value("spacing", "LIST", "Or: resample to this size of a pixel, in the files' unit; one, or one for each axis",
             images.spacing)
      .rival_of({"resize"})
      .with(kFixed);
  table.value("mean", "LIST", "Subtracted from images scaled to 0..1", images.mean).with(kFixed);
  table.value("std", "LIST", "What they are then divided by", images.std).with(kFixed);
  table.value("replace-nan", "VALUE", "Stands in for pixels that are not finite, which are otherwise an error",
              images.replace_nan);
  table.group("Data", kProfile);
  table.value("mean", "LIST", "Has no effect on a profile", images.mean);
  table.value("std", "LIST", "Likewise", images.std);
  table.group("Data", kReading);
  table
      .value("prepared", "true|false", "Whether arrays are already the network's input, or need the preparation",
             images.prepared)
      .with(kFixed);
  table.flag("ignore-metadata", "Read TIFFs as plain pages, and no-data as ordinary values", images.ignore_metadata)
      .with(kFixed);
}

void add_targets(Options& table, Recipe& recipe) {
  const auto has_targets = [&recipe] { return recipe.command != kOptimize || !recipe.masks.empty(); };
  DataOptions& data = recipe.data;
  table.group("Data", kScoring | kNewRecipe);
  table
      .choice("task", "classes that exclude each other, independent labels, or values; by default found out", data.task,
              {"classes", "labels", "values"})
      .only_with("--targets", has_targets);
  table
      .value("classes", "LIST",
             "The mask value of each class, such as 0,127,255 or sky=#0000ff,land=*; by default found out",
             data.classes)
      .only_with("--targets", has_targets);
  table.value("ignore-label", "LIST", "Mask values that do not count", data.ignore_label)
      .only_with("--targets", has_targets);
  table.flag("skip-unpaired", "Leave out files that have no partner", data.skip_unpaired)
      .only_with("--targets", has_targets);
  table.flag("guess-pairs", "Pair files whose names are alike only in their numbers", data.guess_pairs)
      .only_with("--targets", has_targets);
  table
      .flag("ignore-geometry", "Lay masks on images pixel by pixel, wherever their headers place them",
            data.ignore_geometry)
      .only_with("--targets", has_targets);
  table.group("Data", kScoring);
  table.value("weight-maps", "PATH", "A weight for each pixel's loss, paired by name", data.weight_maps)
      .only_with("--targets", has_targets)
      .with(kRead | kOfFiles);
  table.bytes("cache", "The most that decoded images may take; 0 is none", data.cache_bytes).with(kLocal);
}

void add_sampling(Options& table, Recipe& recipe) {
  table.group("Sampling", kTrain);
  table.size("crop", "Train on random crops of this size; by default the model's own, or none", recipe.crop)
      .with(kKept | kOfFiles);
  table.checked("augment", "LIST", std::string(data::Augmentation::help()), recipe.augment, data::Augmentation::parse)
      .with(kOfFiles);
  table.value("steps-per-epoch", "N", "An epoch is this many batches; by default one pass", recipe.epoch_batches)
      .with(kFixed);
  table
      .value("foreground", "SHARE", "Of the crops, centred on a class other than the background",
             recipe.sampling.foreground)
      .with(kOfFiles);
  table.flag("sample-unlabelled", "Also take crops in which no pixel counts", recipe.sampling.labelled_only, false)
      .with(kOfFiles | kFixed);
}

void add_validation(Options& table, ValidationOptions& validation) {
  table.group("Validation", kTrain);
  table.value("val-images", "PATH", "Images to validate on", validation.images).with(kRead);
  table.value("val-masks", "PATH", "Their masks", validation.masks).also("val-targets").with(kRead);
  table.named_paths("val-input", "Their further inputs; by default those of --input", validation.further);
  table.value("val-split", "SHARE", "Or: validate on this share of the training data, such as 0.2", validation.split)
      .rival_of({"val-images", "val-masks", "val-input"})
      .with(kFixed | kOfFiles);
  table.flag("split-pages", "Let the pages of one file fall on both sides of that split", validation.splits_pages)
      .only_with("--val-split", [&validation] { return validation.split.has_value(); })
      .with(kFixed | kOfFiles);
  table.value("folds", "K", "Or: cut the training data into so many parts, and validate on one", validation.folds)
      .rival_of({"val-split", "val-images", "val-masks", "val-input"})
      .with(kFixed | kOfFiles);
  table.value("fold", "I", "Which one, from 0", validation.fold)
      .only_with("--folds", [&validation] { return validation.folds.has_value(); })
      .with(kFixed | kOfFiles);
  table.value("val-every", "EPOCHS", "How often", validation.every);
  table
      .value("monitor", "NAME", "The score that chooses the best model and moves patience and plateau, such as dice",
             validation.monitor)
      .with(kFixed);
  table.value("patience", "EPOCHS", "Stop when that has not improved for so long; 0 never does", validation.patience);
}

void add_loss(Options& table, Recipe& recipe) {
  Loss& loss = recipe.objective.loss;
  const auto has_loss = [&recipe] { return recipe.command != kOptimize || !recipe.masks.empty(); };
  table.group("Loss", kScoring | kProfile, kFixed | kKept);
  table
      .custom(
          "loss", "SUM",
          "bce, ce, dice, jaccard, focal, mse, l1, a sum such as bce+0.5*dice, or your own as FILE.onnx; by default "
          "the "
          "model's, or what suits the targets",
          [&loss](Word sum) {
            if (lower_case(sum).ends_with(".onnx")) loss.file = sum;
            loss.terms = parse_loss(loss.file.empty() ? sum : "own");
          },
          [&loss] { return Options::one_word(loss.file.empty() ? to_string(loss.terms) : print_value(loss.file)); })
      .only_with("--targets", has_loss);
  table.value("class-weights", "LIST", "One a class; for one channel, background and foreground", loss.class_weights)
      .part_of("loss")
      .only_with("targets and a --loss for masks, such as bce, ce or dice",
                 [&loss, has_loss] { return has_loss() && loss.wants_classes() && !loss.has(LossKind::own); });
  table.value("focal-gamma", "G", "The focal loss's exponent", loss.focal_gamma)
      .part_of("loss")
      .only_with("--loss focal", [&loss, has_loss] { return has_loss() && loss.has(LossKind::focal); });
  table
      .value("output-weights", "LIST", "Deep supervision: the loss's weight on each output, such as 1,0.5,0.25",
             recipe.objective.output_weights)
      .part_of("loss")
      .only_with("--targets", has_loss);
}

void add_optimizer(Options& table, Recipe& recipe) {
  using enum OptimizerKind;
  OptimizerOptions& optimizer = recipe.optimizer;
  const auto is_adam = [&optimizer] { return optimizer.kind == adam || optimizer.kind == adamw; };
  const auto is_sgd = [&optimizer] { return optimizer.kind == sgd; };
  const auto is_lbfgs = [&optimizer] { return optimizer.kind == lbfgs; };
  constexpr const char* kAdam = "--optimizer adam or adamw";
  constexpr const char* kElementwise = "--optimizer adam, adamw or sgd";
  table.group("Optimizer", kTrain | kOptimize | kProfile);
  table
      .choice("optimizer", "adam, adamw or sgd; for `optimize` also lbfgs", optimizer.kind,
              {"adam", "adamw", "sgd", "lbfgs"})
      .with(kFixed);
  table.value("momentum", "M", "Of sgd", optimizer.momentum).only_with("--optimizer sgd", is_sgd);
  table.value("beta1", "B", "Of adam and adamw", optimizer.beta1).only_with(kAdam, is_adam);
  table.value("beta2", "B", "Likewise", optimizer.beta2).only_with(kAdam, is_adam);
  table.value("epsilon", "E", "Likewise", optimizer.epsilon).only_with(kAdam, is_adam);
  table.value("weight-decay", "W", "By default 0.01 for adamw, else 0", optimizer.weight_decay)
      .only_with(kElementwise, std::not_fn(is_lbfgs));
  table.value("clip-norm", "NORM", "Scale the gradients down to this L2 norm; 0 never does", optimizer.clip_norm)
      .only_with(kElementwise, std::not_fn(is_lbfgs));
  table.group("Optimizer", kTrain | kProfile);
  table.value("accumulate", "N", "Batches whose gradients make one step", optimizer.accumulate).with(kFixed);
  table.flag("accumulate-by-size", "Weigh them by their samples, not by their pixels that count", optimizer.by_size)
      .only_with("--accumulate", [&optimizer] { return optimizer.accumulate > 1; })
      .with(kFixed);
  table.flag("nesterov", "Nesterov's momentum", optimizer.nesterov).only_with("--optimizer sgd", is_sgd);
  table
      .flag("no-bias-decay", "Spare biases and the scales of normalisations the weight decay", optimizer.decays_biases,
            false)
      .only_with("a --weight-decay, or --optimizer adamw",
                 [&optimizer] { return optimizer.weight_decay.value_or(optimizer.kind == adamw) > 0; });
  table.repeated("lr-scale", "GLOB=FACTOR", "Weights with such names learn at so much of the rate; may be repeated",
                 optimizer.rate_scales);
  table
      .value("ema", "DECAY", "Validate and save a moving average of the weights, such as 0.99; 0 for none",
             optimizer.average_decay)
      .with(kFixed);
  table.group("Optimizer", kOptimize);
  table.value("history", "N", "Steps that lbfgs remembers, at two copies of the input each", recipe.history)
      .only_with("--optimizer lbfgs", is_lbfgs);
}

void add_schedule(Options& table, Recipe& recipe) {
  using enum ScheduleKind;
  Schedule& schedule = recipe.schedule;
  const auto is_any_of = [&schedule](std::vector<ScheduleKind> kinds) {
    return [&schedule, kinds = std::move(kinds)] { return std::ranges::count(kinds, schedule.kind) > 0; };
  };
  const char* period = recipe.command == kTrain ? "EPOCHS" : "STEPS";
  table.group("Optimizer", kTrain);
  table.value("lr", "RATE", "The learning rate", schedule.rate);
  table.group("Optimizer", kOptimize);
  table.value("lr", "RATE", "The learning rate; by default 0.01, or 1 for lbfgs", recipe.input_rate);
  table.group("Optimizer", kTrain | kOptimize);
  table.choice("schedule", "Of the learning rate: constant, cosine, poly, step or plateau", schedule.kind,
               {"constant", "cosine", "poly", "step", "plateau"});
  table.value("warmup", "STEPS", "Raise the rate evenly over the first steps", schedule.warmup_steps);
  table.value("min-lr", "RATE", "The least that a schedule goes down to", schedule.least_rate)
      .only_with("--schedule cosine, poly, step or plateau", is_any_of({cosine, poly, step, plateau}));
  table.value("lr-factor", "F", "What step and plateau multiply the rate by", schedule.factor)
      .only_with("--schedule step or plateau", is_any_of({step, plateau}));
  table.value("lr-every", period, "Between the cuts of step", schedule.every)
      .only_with("--schedule step", is_any_of({step}));
  table.value("lr-patience", period, "Without improvement that plateau bears", schedule.patience)
      .only_with("--schedule plateau", is_any_of({plateau}));
}

void add_run(Options& table, Recipe& recipe) {
  table.group("Run", kTrain);
  table.value("out", "DIR", "The folder for models, checkpoints and reports", recipe.out).with(kRequired | kUnrecorded);
  table.value("epochs", "N", "Passes over the data; by default " + print_value(kDefaultEpochs), recipe.epochs);
  table.value("steps", "N", "Or: updates", recipe.steps).rival_of({"epochs"});
  table.value("checkpoint-every", "STEPS", "0 for every five minutes", recipe.checkpoint_every);
  table.flag("resume", "Go on from --out as it was begun, or begin if nothing is there", recipe.resume)
      .rival_of({"overwrite"})
      .with(kUnrecorded);
  table.flag("overwrite", "Replace the run in --out", recipe.overwrite).with(kUnrecorded);

  table.group("Run", kOptimize);
  table.value("out", "PATH", "An image, a .npy file or a folder", recipe.out).with(kRequired);
  table.flag("overwrite", "Also replace files in the folder that ortrain did not write", recipe.overwrite);
  table.value("steps", "N", "Updates", recipe.steps);
  table.value("checkpoint-every", "STEPS", "Write --out this often; 0 for only at the end", recipe.checkpoint_every);

  table.group("Run", kReading, kUnrecorded);
  table.flag("dry-run", "Open, check and plan everything, write nothing, and print the peak memory", recipe.dry_run);
}

void add_results(Options& table, Recipe& recipe) {
  ResultOptions& results = recipe.results;
  table.group("Results", kInfer);
  table.value("out", "PATH", "A folder, an image or a .npy file", recipe.out).with(kRequired);
  table.flag("overwrite", "Also replace files in the folder that ortrain did not write", recipe.overwrite);
  table.choice("write",
               "masks, probabilities or values; by default masks, or values in a .npy file or from a model that has "
               "learnt values",
               results.rendering, {"masks", "probabilities", "values"});
  table.value("threshold", "P", "The probability above which a channel's label holds; by default 0.5",
              results.threshold);
  table.checked("value-range", "LOW:HIGH", "The values that are black and white in a picture", results.value_range,
                [](Word range) { data::parse_interval(range, "--value-range"); });
  table.checked(
      "format", "NAME",
      "Of the files in a folder: png, jpg, tif, ome.tif, ome.zarr, nii or nii.gz; by default the input's kind",
      results.format, [](Word name) {
        if (name.find('/') != std::string::npos || !data::is_image_name("a." + name))
          fail("--format takes png, jpg, tif, ome.tif, ome.zarr, nii or nii.gz, not '{}'.", name);
      });
  table.flag("overlay", "Also write NAME_overlay.png: the classes in colour over the image", results.overlay);
  table.group("Results", kEval);
  table.value("per-case", "FILE", "Also write each case's scores into a CSV file", results.per_case);
}

void add_usage(Options& table, Recipe& recipe) {
  UsageOptions& usage = recipe.usage;
  table.group(recipe.command == kTrain ? "Validation" : "Predicting", kTrain | kEval | kInfer | kExport, kFixed);
  table.checked("window", "HxW|whole",
                "Predict by windows; by default those of the crop, if the model takes statistics over its whole input",
                usage.window, [](Word size) { size == "whole" ? Shape{} : parse_size(size); });
  table.value("overlap", "SHARE", "Of neighbouring windows", usage.overlap);
  table.group("Predicting", kEval | kInfer);
  table.choice("tta", "flip for the mean over all mirrorings", usage.mirrors, {"none", "flip"});
  table.repeated("ensemble", "MODEL", "Take the mean with this model too; may be repeated", usage.ensemble)
      .with(kRead | kPath | kLocal);
  table.flag("any-range", "Accept images far outside the range that the model was trained on", usage.any_range);
}

void add_export(Options& table, Recipe& recipe) {
  ExportOptions& exporting = recipe.exporting;
  const auto is_package = [&recipe] { return lower_case(recipe.out.extension().string()) == ".zip"; };
  table.group("Export", kExport);
  table.value("out", "FILE", "An .onnx file that needs nothing else, or a BioImage.IO package in a .zip", recipe.out)
      .with(kRequired);
  table.flag("overwrite", "Replace it if it exists", recipe.overwrite);
  table.choice("pixels", "uint8, uint16, int16 or float32; by default the type of the training files", exporting.pixels,
               Words(data::kPixelTypeNames.begin(), data::kPixelTypeNames.end()));
  table
      .value("threshold", "P", "The probability above which a channel's label holds; by default 0.5",
             recipe.results.threshold)
      .only_with("an .onnx file", std::not_fn(is_package));
  table.repeated("author", "NAME", "Of a package; may be repeated", exporting.authors)
      .only_with("a .zip file", is_package);
  table.value("license", "ID", "Of a package, as SPDX names it, such as CC-BY-4.0", exporting.license)
      .only_with("a .zip file", is_package);
}

void add_studies(Options& table, Recipe& recipe) {
  StudyOptions& study = recipe.study;
  table.group("Step", kStudying);
  table.size("size", "Of the images; by default the one that the model was exported at", study.size);
  table.value("mode", "NAME", "What the step is for: train, infer or optimize", study.mode);
  table.group("Step", kProfile);
  table.flag("run", "Also measure, on random data", study.run);
  table.value("steps", "N", "How many steps to measure", recipe.steps).only_with("--run", [&] { return study.run; });
  table.flag("largest", "Also find the largest batch and image that fit at full speed", study.largest);
  table.value("out", "FILE", "Write a page with memory over the step and the streams' timeline", recipe.out);
  table.value("trace", "FILE", "Write the timeline for Perfetto", study.trace);
  table.group("Step", kInspect);
  table.value("dot", "STAGE",
              "Print the graph for Graphviz: imported, training (with loss, gradients and updates), fused, final (with "
              "recomputation and narrow types) or program (on the devices' streams)",
              study.dot);
}

void add_devices(Options& table, ExecutionOptions& execution) {
  PlanOptions& plan = execution.plan;
  table.group("Devices and memory", kModelled | kNewRecipe, kOfModel);
  table
      .value("devices", "LIST", "Such as cuda:0,cuda:1 or cpu:0,cpu:1; by default every GPU, else the CPU",
             execution.devices)
      .with(kLocal);
  table.custom(
      "strategy", "NAME",
      "How devices share the work: data (by samples), spatial (by parts of each image), grid (both), layers, or auto",
      [&plan](Word name) { plan.strategy = parse_strategy(name); }, [&plan] { return Words{name_of(plan.strategy)}; });
  table.size("mesh", "How many devices lie along each spatial axis; those left over share the samples", plan.mesh);
  table.custom(
      "memory", "SIZE[,SIZE]",
      "The most that each device's arena may take, such as 11GiB; by default 90% of the device",
      [&plan](Word list) {
        for (Word size : split_at(',', list)) plan.memory.push_back(parse_bytes(size));
      },
      [&plan] {
        Words sizes;
        for (const int64_t bytes : plan.memory) sizes.push_back(print_bytes(bytes));
        return Options::one_word(print_value(sizes));
      });
  table.bytes("host-memory", "The most host memory for tensors that do not fit a GPU; the rest go to disk",
              plan.host_memory);
  table.bytes("disk", "The most that may be spilled to disk; 0 is none; by default what is free", plan.disk);
  table.value("spill-dir", "DIR", "Where tensors wait on disk; by default $TMPDIR, else /var/tmp",
              execution.spill_directory);
  table.repeated("place", "GLOB=DEVICE", "Pin layers and variables to a device; may be repeated", plan.pins);
  table.repeated("colocate", "GLOB,GLOB", "Keep layers and variables on one device; may be repeated", plan.colocations);
  table.flag("log-placement", "Say where every weight, optimiser slot and moving statistic lives",
             execution.log_placement);
  table.choice("precision", "fp32, tf32, bf16 or fp16; by default fp32, or tf32 on a GPU that has it",
               execution.precision, {"fp32", "tf32", "bf16", "fp16"});
  table.choice("algorithm", "auto, or direct to rule out Winograd and FFT convolutions", execution.direct_convolutions,
               {"auto", "direct"});
  table.flag("autotune", "Time the library's algorithms, and keep the fastest", execution.autotune);
  table.flag("nondeterministic", "Admit GPU algorithms whose bits differ from run to run", execution.nondeterministic);
  table.value("threads", "N", "For all CPU devices together; 0 for every core", execution.threads).with(kLocal);
}

void add_new_things(Options& table, Recipe& recipe) {
  UNetOptions& unet = recipe.unet;
  table.group("Options", kNewUNet);
  table.value("out", "FILE", "The ONNX file to write", recipe.out).with(kRequired);
  table.flag("overwrite", "Replace it if it exists", recipe.overwrite);
  table.value("channels", "N", "Of the input: 1 for grey, 3 for colour", unet.channels);
  table.value("classes", "N", "Channels of the output: 1 for foreground against background", unet.classes);
  table.value("depth", "N", "How often the size is halved", unet.depth);
  table.value("filters", "N", "At full size; they double at each level", unet.filters);
  table.value("dimensions", "N", "2 for images, 3 for volumes", unet.dimensions);
  table.choice("normalization", "none, batch, instance or group", unet.normalization,
               {"none", "batch", "instance", "group"});
  table.choice("upsampling", "transposed, nearest or linear", unet.upsampling, {"transposed", "nearest", "linear"});
  table.value("dropout", "P", "After each block", unet.dropout);
  table.flag("attention", "Attention gates on the skip connections", unet.attention);
  table.flag("unpadded", "Unpadded convolutions and cropped skips, as in the original U-Net", unet.padded, false);
  table.flag("probabilities", "End in a Sigmoid or a Softmax, and not in logits", unet.probabilities);
  table.value("seed", "N", "Of the weights", unet.seed);

  table.group("Data", kNewRecipe, kRead);
  table.value("dataset", "DIR", "In nnU-Net's layout: imagesTr, labelsTr and dataset.json", recipe.choosing.dataset)
      .rival_of({"images", "masks"})
      .with(kUnrecorded);
  table.value("images", "PATH", "Or: a folder, an image or a multi-page TIFF", recipe.images);
  table.value("masks", "PATH", "What the model should give for them, paired by name", recipe.masks).also("targets");
  table.group("Options", kNewRecipe, kUnrecorded);
  table.value("minutes", "N", "How long the training may take on these devices", recipe.choosing.minutes);
  table.value("out", "DIR", "Gets network.onnx and options.toml", recipe.out).with(kRequired);
  table.flag("overwrite", "Replace those if they exist", recipe.overwrite);
  table.group("Options", kNewRecipe);
  table.value("seed", "N", "Of the weights and of every random draw", recipe.load.seed);

  table.group("Options", kNewCells);
  table.value("out", "DIR", "Gets the folders images and masks", recipe.out).with(kRequired);
  table.flag("overwrite", "Write into them even if they exist", recipe.overwrite);
  table.value("count", "N", "Pictures", recipe.cells.count);
  table.value("side", "N", "Their height and width", recipe.cells.side);
  table.value("seed", "N", "Of their content", recipe.load.seed);
}

}  // namespace

Options options_of(Recipe& recipe) {
  Options table;
  add_model(table, recipe);
  add_files(table, recipe);
  add_targets(table, recipe);
  add_preparation(table, recipe);
  add_sampling(table, recipe);
  add_validation(table, recipe.validation);
  add_studies(table, recipe);
  add_usage(table, recipe);
  add_results(table, recipe);
  add_export(table, recipe);
  add_run(table, recipe);
  add_loss(table, recipe);
  add_optimizer(table, recipe);
  add_schedule(table, recipe);
  add_devices(table, recipe.execution);
  add_new_things(table, recipe);
  table.group("General", kEveryCommand, kUnrecorded);
  table.value("config", "FILE", "Take options from a TOML file; the command line wins", recipe.config).with(kRead);
  table.flag("json", "Print one JSON object, and nothing else, on the standard output", recipe.json);
  table.keep_only(recipe.command);
  return table;
}

}  // namespace ortrain
