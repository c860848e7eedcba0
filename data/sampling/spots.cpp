#include "data/sampling/spots.h"

#include <algorithm>

#include "data/cases/targets.h"

namespace ortrain::data {
namespace {

constexpr int kMostRedraws = 8;

// As classes_of() has them, for any kind of target. Of values, every pixel that counts is background.
Raster classes_in(const Dataset& dataset, const Sample& sample) {
  if (dataset.class_map()) return sample.target;
  const int64_t channels = sample.target.channels();
  const bool has_background = dataset.task() == Task::classes && channels > 1;
  return mapped(joined_channels({sample.target, sample.weight_or_ones()}), 1,
                [=, are_values = dataset.task() == Task::values](const float* from, float* to, int64_t pixels) {
                  for (int64_t i = 0; i < pixels; ++i, from += channels + 1) {
                    // Of nested labels the last is mostly the smallest.
                    int64_t last = are_values ? 0 : channels;
                    while (last > 0 && from[last - 1] <= 0.5F) --last;
                    to[i] = from[channels] * static_cast<float>(has_background ? std::max<int64_t>(last, 1) : last + 1);
                  }
                });
}

}  // namespace

void Spots::Pixels::add(int64_t first, int64_t pixels, size_t most) {
  // Uneven steps, since even ones would keep to some columns.
  for (; next < count + pixels; next += 1 + static_cast<int64_t>(mix(next) % (2 * stride - 1))) {
    kept.push_back(first + next - count);
    if (kept.size() < most) continue;
    for (size_t i = 0; i < most / 2; ++i) kept[i] = kept[2 * i];
    kept.resize(most / 2);
    stride *= 2;
  }
  count += pixels;
}

Spots::Spots(const Dataset& dataset, int64_t index, const Shape& crop, size_t most) : extent_(dataset.extent(index)) {
  for (size_t axis = 0; axis < extent_.size(); ++axis) {
    // A quarter turn swaps the last two sides.
    const bool turns = extent_.size() >= 2 && axis + 2 >= extent_.size();
    cell_.push_back(std::max<int64_t>(1, (turns ? std::min(crop.back(), crop[crop.size() - 2]) : crop[axis]) / 2));
    cells_.push_back(ceil_div(extent_[axis], cell_.back()));
  }
  marked_.resize(element_count(cells_));
  const Raster classes = resized(classes_in(dataset, dataset.compact_sample(index)), extent_, Interpolation::nearest);
  for_each_class_run(classes, [&](int number, int64_t first, int64_t pixels) {
    if (number < 0) return;
    classes_.resize(std::max<size_t>(classes_.size(), number + 1));
    classes_[number].add(first, pixels, most);
    mark_cells(first, pixels);
  });
}

void Spots::mark_cells(int64_t first, int64_t pixels) {
  for (const int64_t end = first + pixels; first < end;) {
    int64_t cell = 0;
    int64_t stride = 1;
    int64_t rest = first;
    for (size_t axis = extent_.size(); axis-- > 0; stride *= cells_[axis]) {
      cell += rest % extent_[axis] / cell_[axis] * stride;
      rest /= extent_[axis];
    }
    marked_[cell] = true;
    const int64_t column = first % extent_.back();
    first += std::min(cell_.back() - column % cell_.back(), extent_.back() - column);
  }
}

bool Spots::holds_marked_cell(const Region& crop) const {
  Region inside;
  for (size_t axis = 0; axis < crop.size(); ++axis) {
    inside.push_back({ceil_div(crop[axis].begin, cell_[axis]),
                      crop[axis].end >= extent_[axis] ? cells_[axis] : crop[axis].end / cell_[axis]});
  }
  bool found = false;
  for_each_run(inside, cells_, [&](int64_t first, int64_t count) {
    for (int64_t cell = first; cell < first + count; ++cell) found |= marked_[cell];
  });
  return found;
}

Shape Spots::place_of(int64_t pixel) const {
  Shape place(extent_.size());
  for (size_t axis = extent_.size(); axis-- > 0; pixel /= extent_[axis]) place[axis] = pixel % extent_[axis];
  return place;
}

bool Spots::has_labels() const { return !classes_.empty(); }

std::optional<Region> Spots::on_foreground(const Region& crop, const Shape& extent, Dice dice) const {
  std::vector<const Pixels*> present;
  for (size_t number = 1; number < classes_.size(); ++number) {
    if (classes_[number].count > 0) present.push_back(&classes_[number]);
  }
  if (present.empty()) return std::nullopt;
  const std::vector<int64_t>& pixels = present[dice.below(std::ssize(present), 0)]->kept;
  const Shape place = place_of(pixels[dice.below(std::ssize(pixels), 1)]);
  Region moved;
  for (size_t axis = 0; axis < crop.size(); ++axis) {
    const int64_t side = crop[axis].size();
    const int64_t begin = std::clamp<int64_t>(place[axis] - side / 2, 0, extent[axis] - side);
    moved.push_back({begin, begin + side});
  }
  return moved;
}

Region Spots::on_labels(Region crop, const Shape& extent, Dice dice) const {
  const auto move_within = [&](size_t axis, int64_t least, int64_t most, Dice with) {
    const int64_t begin = least + with.below(most - least + 1, kCrop + axis);
    crop[axis] = {begin, begin + crop[axis].size()};
  };
  // Drawing again is fair to all labelled parts of a vast scene. Where they are rare, a pixel of theirs is taken.
  for (int draw = 0; draw < kMostRedraws; ++draw) {
    if (holds_marked_cell(crop)) return crop;
    for (size_t axis = 0; axis < crop.size(); ++axis)
      move_within(axis, 0, extent[axis] - crop[axis].size(), {subkey(dice.key, 2 + draw)});
  }
  int64_t total = 0;
  for (const Pixels& pixels : classes_) total += pixels.count;
  auto chosen = classes_.begin();
  for (int64_t rank = dice.below(total, 0); rank >= chosen->count; ++chosen) rank -= chosen->count;
  const Shape place = place_of(chosen->kept[dice.below(std::ssize(chosen->kept), 1)]);
  for (size_t axis = 0; axis < crop.size(); ++axis) {
    const int64_t side = crop[axis].size();
    move_within(axis, std::max<int64_t>(0, place[axis] - side + 1), std::min(place[axis], extent[axis] - side), dice);
  }
  return crop;
}

}  // namespace ortrain::data
