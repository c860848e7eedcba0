// Which value of a mask means which class.
#pragma once

#include <map>
#include <string_view>

#include "data/raster/image.h"

namespace ortrain::data {

// A grey level, a palette index, or a colour.
using Label = int64_t;
inline constexpr Label kFirstColour = Label{1} << 40;

Label label_of(Colour colour);  // A grey colour is its level.
Colour colour_of(Label label);
std::string format_label(Label label);  // "127", "#00ff00"
Label parse_label(std::string_view label);
// The largest difference in any of red, green and blue.
int64_t distance(Label a, Label b);

struct ClassMap {
  static constexpr int kIgnored = -1;
  static constexpr int kUnknown = -2;

  struct Class {
    std::string name;
    std::vector<Range> labels;  // The first is what outputs are written with.
    bool takes_the_rest = false;
    bool operator==(const Class&) const = default;
  };

  std::vector<Class> classes;  // A model with one output channel has two: background and foreground.
  std::vector<Label> ignored;
  bool nearest = false;          // Masks are lossy or smoothed: an unknown label counts as the closest known one.
  bool palette_colours = false;  // Palettes differ between files, so their colours count and not their indices.
  // The colours of labels that are palette indices, by which the same masks are known in RGB or another palette.
  std::map<Label, Label> palette;

  // The class of a label, kIgnored or kUnknown.
  int class_of(Label label) const;
  Label label_for(int index) const;
  std::string name_of(int index) const;  // The given name, or "class 2".

  // The same classes, with the colours of `palette` in place of its indices.
  ClassMap by_colours() const;

  // For people: "0 -> class 0, 127 -> class 1, 255 ignored".
  std::string describe(size_t most = 32) const;
  // For a model's metadata.
  std::string serialise() const;
  static ClassMap deserialise(std::string_view stored);
  // The value of --classes, one entry a class: "0,127,255", "#000000,#00ff00", "0,1-9+20", "sky=0,land=*".
  static ClassMap parse(std::string_view list);
  // Class i is label i, or for one channel 0 and 255.
  static ClassMap plain(int64_t channels);

  bool operator==(const ClassMap&) const = default;
};

// The colour in which a class is shown; class 0 is black.
Colour class_colour(int index);

}  // namespace ortrain::data
