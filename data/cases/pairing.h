// Which mask goes with which image, by their names.
#pragma once

#include "data/cases/listing.h"

namespace ortrain::data {

struct Pairing {
  std::vector<std::pair<std::filesystem::path, std::filesystem::path>> pairs;  // In the order of the images.
  Files lone_images;
  Files lone_masks;
  bool guessed = false;  // No names were alike, so what those of each side share was left out.
};

// Names may have folders, which count unless nothing is paired with them.
// Equal names come first, whatever their case and extension; then names that are equal without words such as "img" and
// "mask"; then without nnU-Net's "_0000" too. If that pairs nothing, what all the names of each side have in common is
// left out.
Pairing pair_by_name(const Files& images, const Files& masks);

// Such as "mask" or "gt", in lower case.
bool is_mask_word(const std::string& word);

// The images and the masks of a folder that holds both: masks have such a word in their names, or else the more
// exact format of two files with one name.
std::pair<Files, Files> tell_masks_apart(const Files& files);

}  // namespace ortrain::data
