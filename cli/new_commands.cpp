// The commands that make something to begin with: new unet and new cells.
#include <algorithm>

#include "cli/command.h"
#include "cli/json_output.h"
#include "data/output/synthetic.h"
#include "models/unet.h"
#include "runtime/error.h"

namespace ortrain {
namespace {

namespace fs = std::filesystem;

// `names` are in the order of the enumeration.
template <typename Enum>
void declare_choice(Options& options, const std::string& name, const std::vector<std::string>& names, Enum& target) {
  std::string list;
  for (const std::string& choice : names) list += (list.empty() ? "" : ", ") + choice;
  options
      .custom(name, "NAME", list,
              [name, names, list, &target](const std::string& word) {
                const auto found = std::ranges::find(names, word);
                if (found == names.end()) fail("--{} takes one of {}, not '{}'.", name, list, word);
                target = static_cast<Enum>(found - names.begin());
              })
      .by_default(names[static_cast<size_t>(target)]);
}

void require_free(const fs::path& path, bool overwrite) {
  if (!overwrite && exists(path))
    fail("'{}' exists. Replace it by --overwrite, or choose another --out.", path.string());
}

class NewUNetCommand final : public Command {
 public:
  CommandHelp help() const override {
    return {"new unet", "A freshly initialised U-Net", R"(  ortrain new unet --out unet.onnx
  ortrain new unet --out unet.onnx --channels 3 --classes 5 --filters 64 --attention
  ortrain new unet --out unet3d.onnx --dimensions 3 --depth 3 --normalization instance
)"};
  }

  void declare(Options& options) override {
    options.value("out", "FILE", "The ONNX file to write", out_).required();
    options.flag("overwrite", "Replace it if it exists", overwrite_);
    options.value("channels", "N", "Of the input: 1 for grey, 3 for colour", unet_.channels);
    options.value("classes", "N", "Channels of the output: 1 for foreground against background", unet_.classes);
    options.value("depth", "N", "How often the size is halved", unet_.depth);
    options.value("filters", "N", "At full size; they double at each level", unet_.filters);
    options.value("dimensions", "N", "2 for images, 3 for volumes", unet_.dimensions);
    declare_choice(options, "normalization", {"none", "batch", "instance", "group"}, unet_.normalization);
    declare_choice(options, "upsampling", {"transposed", "nearest", "linear"}, unet_.upsampling);
    options.value("dropout", "P", "After each block", unet_.dropout);
    options.flag("attention", "Attention gates on the skip connections", unet_.attention);
    options.flag("unpadded", "Unpadded convolutions and cropped skips, as in the original U-Net", unet_.padded, false);
    options.flag("probabilities", "End in a Sigmoid or a Softmax, and not in logits", unet_.probabilities);
    options.value("seed", "N", "Of the weights", unet_.seed);
  }

  void run(const Invocation& call) override {
    require_free(out_, overwrite_);
    if (out_.has_parent_path()) create_directories(out_.parent_path());
    const int64_t parameters = write_unet(out_, unet_);
    if (call.console.wants_json()) return call.console.print_json(written_json(out_, "parameters", parameters));
    call.console.say(text("{}: a U-Net of {} parameters", out_.string(), parameters));
  }

 private:
  UNetOptions unet_;
  fs::path out_;
  bool overwrite_ = false;
};

class NewCellsCommand final : public Command {
 public:
  CommandHelp help() const override {
    return {"new cells", "A made-up data set of cells under a microscope, to try things on",
            "  ortrain new cells --out cells --count 64\n"};
  }

  void declare(Options& options) override {
    options.value("out", "DIR", "Gets the folders images and masks", out_).required();
    options.flag("overwrite", "Write into them even if they exist", overwrite_);
    options.value("count", "N", "Pictures", count_);
    options.value("side", "N", "Their height and width", side_);
    options.value("seed", "N", "Of their content", seed_);
  }

  void run(const Invocation& call) override {
    if (count_ < 1 || side_ < 16 || side_ > 16384) fail("--count must be at least 1, and --side from 16 to 16384.");
    require_free(out_ / "images", overwrite_);
    require_free(out_ / "masks", overwrite_);
    data::write_synthetic_cells(out_, count_, side_, seed_);
    if (call.console.wants_json()) return call.console.print_json(written_json(out_, "samples", count_));
    call.console.say(text("{}: {} pictures of cells and their masks", out_.string(), count_));
  }

 private:
  fs::path out_;
  bool overwrite_ = false;
  int count_ = 32;
  int side_ = 128;
  uint64_t seed_ = 0;
};

}  // namespace

std::unique_ptr<Command> make_new_unet_command() { return std::make_unique<NewUNetCommand>(); }
std::unique_ptr<Command> make_new_cells_command() { return std::make_unique<NewCellsCommand>(); }

}  // namespace ortrain
