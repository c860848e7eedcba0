#include "cli/commands.h"

namespace ortrain {
namespace {

constexpr CommandHelp kCommands[] = {
    {kTrain, "train", "Train or fine-tune a model",
     R"(  ortrain train unet.onnx --images data/images --masks data/masks --out run
  ortrain train unet.onnx --images data/images --masks data/masks --out run --val-split 0.2 \
      --loss bce+dice --crop 256x256 --augment flip,rot90 --schedule cosine --epochs 100
  ortrain train denoiser.onnx --images noisy --targets clean --loss mse --memory 11GiB --out run
  ortrain train --out run --resume
)"},
    {kEval, "eval", "Loss and metrics, with no update",
     R"(  ortrain eval run/best.onnx --images test/images --masks test/masks
  ortrain eval denoiser.onnx --images noisy --targets clean --loss mse --json
)"},
    {kInfer, "infer", "Predict", R"(  ortrain infer run/best.onnx new_images --out predicted --overlay
  ortrain infer run/best.onnx slide.tif --out slide_mask.tif --memory 2GiB
  ortrain infer denoiser.onnx noisy.png --out clean.png --write values
  ortrain infer model.onnx x.npy --out y.npy
)"},
    {kOptimize, "optimize", "Descend on the input and leave the weights alone",
     R"(  ortrain optimize style_loss.onnx photo.jpg --out styled.png --optimizer lbfgs --steps 300
  ortrain optimize model.onnx x.npy --targets y.npy --loss mse --out better_x.npy
)"},
    {kProfile, "profile", "Memory and time of a step, from its plan or measured",
     R"(  ortrain profile unet.onnx --size 2960x5258 --devices gpu --memory 11GiB
  ortrain profile unet.onnx --size 512x512 --batch 16 --devices h100,h100
  ortrain profile unet.onnx --size 1024x1024 --mode infer --run --out report.html
)"},
    {kInspect, "inspect", "A model's layers, variables and valid sizes, and what its exporter dropped",
     R"(  ortrain inspect unet.onnx
  ortrain inspect unet.onnx --size 512x512 --freeze 'encoder.*'
  ortrain inspect unet.onnx --dot training | dot -Tsvg > step.svg
  ortrain inspect unet.onnx --dot program --devices cpu:0,cpu:1 --strategy spatial
)"},
    {kExport, "export", "A model with its preparation, for other programs",
     R"(  ortrain export run/best.onnx --out cells.onnx
  ortrain export run/best.onnx --out cells.zip --license CC-BY-4.0
)"},
    {kDevices, "devices", "What this machine has, and why a back end is unavailable", "  ortrain devices\n"},
    {kNewUNet, "new unet", "A freshly initialised U-Net", R"(  ortrain new unet --out unet.onnx
  ortrain new unet --out unet.onnx --channels 3 --classes 5 --filters 64 --attention
  ortrain new unet --out unet3d.onnx --dimensions 3 --depth 3 --normalization instance
)"},
    {kNewRecipe, "new recipe", "A network and the options to train it with, chosen for a data set",
     R"(  ortrain new recipe --dataset Dataset004_Hippocampus --minutes 10 --out recipe
  ortrain new recipe --images data/images --masks data/masks --minutes 60 --out recipe
  ortrain train --config recipe/options.toml --out run
)"},
    {kNewCells, "new cells", "A made-up data set of cells under a microscope, to try things on",
     "  ortrain new cells --out cells --count 64\n"},
};

}  // namespace

std::span<const CommandHelp> all_commands() { return kCommands; }

}  // namespace ortrain
