// Trains a small U-Net over two devices to find a bright square in noise, and writes it to the current folder.
#include <ortrain/ortrain.h>

#include <iostream>
#include <random>

namespace api = ortrain::api;

api::Pairs make_squares(int count, std::mt19937& random) {
  constexpr int kSide = 32;
  api::Array images{{count, 1, kSide, kSide}, {}};
  api::Array masks = images;
  std::normal_distribution<float> noise(0, 0.2F);
  std::uniform_int_distribution<int> corner(0, kSide / 2);
  for (int sample = 0; sample < count; ++sample) {
    const int top = corner(random);
    const int left = corner(random);
    for (int y = 0; y < kSide; ++y) {
      for (int x = 0; x < kSide; ++x) {
        const bool inside = y >= top && y < top + kSide / 2 && x >= left && x < left + kSide / 2;
        masks.values.push_back(inside ? 1 : 0);
        images.values.push_back(masks.values.back() + noise(random));
      }
    }
  }
  return {images, masks};
}

int main() try {
  std::mt19937 random(1);
  api::new_unet("squares.onnx", {{"filters", "4"}, {"depth", "2"}});
  api::Model model("squares.onnx", {{"devices", "cpu:0,cpu:1"}});

  api::Callbacks callbacks;
  callbacks.on_epoch = [](const api::Metrics& epoch) {
    std::cout << "epoch " << epoch.at("epoch") << ": loss " << epoch.at("train_loss") << "\n";
  };
  model.fit(make_squares(32, random), {}, {{"epochs", "8"}, {"lr", "0.02"}, {"augment", "flip"}}, callbacks);
  model.save("squares.onnx");

  const double iou = model.evaluate(make_squares(8, random)).at("iou");
  std::cout << "IoU on new images: " << iou << "\n";
  return iou > 0.9 ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
