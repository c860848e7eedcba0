#include "data/cases/pairing.h"

#include <algorithm>
#include <map>

#include "data/cases/folded_name.h"
#include "runtime/error.h"
#include "runtime/words.h"

namespace ortrain::data {
namespace {

using Words = std::vector<std::string>;
using Keys = std::vector<Words>;

constexpr std::string_view kMaskWords[] = {"mask", "masks",       "msk",   "label",       "labels",       "lbl",
                                           "gt",   "groundtruth", "truth", "seg",         "segmentation", "annotation",
                                           "ann",  "target",      "clean", "annotations", "targets"};
constexpr std::string_view kOtherWords[] = {"weight", "weights"};
// Cityscapes ships these for each image; the first that is there holds its classes.
constexpr std::string_view kCityscapesMasks[] = {"_labeltrainids", "_labelids", "_color", "_instanceids"};
constexpr std::string_view kImageWords[] = {"image", "images", "img", "im", "input", "raw", "volume", "noisy"};

bool is_digit(char letter) { return letter >= '0' && letter <= '9'; }
bool is_number(const std::string& word) { return is_digit(word.front()); }
bool is_role(const std::string& word) {
  return is_mask_word(word) || std::ranges::count(kImageWords, word) > 0 || std::ranges::count(kOtherWords, word) > 0;
}

std::string name_of(const std::filesystem::path& file) {
  std::string name = folded_name((file.parent_path() / stem_of(file)).string());
  for (const char* ending : {"_leftimg8bit", "_gtfine_", "_gtcoarse_"})
    name.resize(std::min(name.size(), name.rfind(ending)));
  return name;
}

std::string name_without_folder(const std::filesystem::path& file) { return name_of(file.filename()); }

Files without_other_renderings(Files masks) {
  const auto rank_of = [](const std::filesystem::path& file) {
    const std::string stem = folded_name(stem_of(file));
    const auto* kind =
        std::ranges::find_if(kCityscapesMasks, [&](std::string_view ending) { return stem.ends_with(ending); });
    return stem.find("_gt") == std::string::npos || kind == std::end(kCityscapesMasks) ? -1 : kind - kCityscapesMasks;
  };
  int64_t best = std::ssize(kCityscapesMasks);
  for (const auto& file : masks) best = rank_of(file) < 0 ? best : std::min(best, rank_of(file));
  std::erase_if(masks, [&](const std::filesystem::path& file) { return rank_of(file) > best; });
  return masks;
}

// The ending is nnU-Net's mark of the first channel, but may as well be the number of a first frame.
std::string name_without_channel(const std::filesystem::path& file) {
  std::string name = name_of(file);
  if (name.ends_with("_0000") && std::ranges::any_of(name.substr(0, name.size() - 5), is_digit))
    name.resize(name.size() - 5);
  return name;
}

Words whole_name(const std::string& name) { return {name}; }

// "case-07b" is case, 7, b.
Words words_of(const std::string& name) {
  Words words;
  bool apart = true;
  for (char letter : name) {
    if (std::string_view("_-. ()[]/").find(letter) != std::string_view::npos) {
      apart = true;
      continue;
    }
    if (apart || is_number(words.back()) != is_digit(letter)) words.emplace_back();
    if (words.back() == "0") words.back().clear();
    words.back() += letter;
    apart = false;
  }
  return words;
}

Words without_roles(const std::string& name) {
  Words words = words_of(name);
  // As in "01.png.mask.png".
  std::erase_if(
      words, [](const std::string& word) { return is_role(word) || word == "png" || word == "jpg" || word == "tif"; });
  return words;
}

Keys keys_of(const Files& files, std::string (*name)(const std::filesystem::path&), Words (*key)(const std::string&)) {
  Keys keys(files.size());
  std::ranges::transform(files, keys.begin(), [&](const std::filesystem::path& file) { return key(name(file)); });
  return keys;
}

// Leaves out the words that all names begin or end with. Numbers beside the part that varies belong to it.
Keys without_shared_words(Keys keys) {
  const Words first = keys.front();
  size_t front = first.size();
  size_t back = first.size();
  for (const Words& words : keys) {
    front = std::min<size_t>(front, std::ranges::mismatch(first, words).in1 - first.begin());
    back = std::min<size_t>(
        back, std::mismatch(first.rbegin(), first.rend(), words.rbegin(), words.rend()).first - first.rbegin());
  }
  front = std::find_if(first.begin(), first.begin() + front, is_number) - first.begin();
  while (back > 0 && (is_number(first[first.size() - back]) || first.size() - back < front)) --back;
  for (Words& words : keys) {
    words.resize(std::max(front, words.size() - back));
    words.erase(words.begin(), words.begin() + front);
  }
  return keys;
}

class Matcher {
 public:
  Matcher(const Files& images, const Files& masks)
      : images_(images), masks_(masks), partners_(images.size(), kNone), taken_(masks.size()) {}

  // Pairs those of the files still alone that have equal keys.
  void match(const Keys& image_keys, const Keys& mask_keys) {
    std::map<Words, std::pair<std::vector<size_t>, std::vector<size_t>>> groups;
    for (size_t i = 0; i < images_.size(); ++i) {
      if (partners_[i] == kNone) groups[image_keys[i]].first.push_back(i);
    }
    for (size_t i = 0; i < masks_.size(); ++i) {
      if (!taken_[i]) groups[mask_keys[i]].second.push_back(i);
    }
    for (const auto& [key, group] : groups) {
      const auto& [images, masks] = group;
      if (images.empty() || masks.empty()) continue;
      if (images.size() > 1) fail_ambiguous(images_[images[0]], images_[images[1]], masks_[masks[0]]);
      if (masks.size() > 1) fail_ambiguous(masks_[masks[0]], masks_[masks[1]], images_[images[0]]);
      partners_[images[0]] = masks[0];
      taken_[masks[0]] = true;
    }
  }

  Pairing result() const {
    Pairing pairing;
    for (size_t i = 0; i < images_.size(); ++i) {
      if (partners_[i] == kNone) pairing.lone_images.push_back(images_[i]);
      if (partners_[i] != kNone) pairing.pairs.emplace_back(images_[i], masks_[partners_[i]]);
    }
    for (size_t i = 0; i < masks_.size(); ++i) {
      if (!taken_[i]) pairing.lone_masks.push_back(masks_[i]);
    }
    return pairing;
  }

 private:
  static constexpr size_t kNone = SIZE_MAX;

  [[noreturn]] static void fail_ambiguous(const std::filesystem::path& one, const std::filesystem::path& other,
                                          const std::filesystem::path& partner) {
    fail("both '{}' and '{}' go with '{}' by their names. Rename or move one of the two.", one.string(), other.string(),
         partner.string());
  }

  const Files& images_;
  const Files& masks_;
  std::vector<size_t> partners_;
  std::vector<bool> taken_;
};

// How likely a file is the mask, by its format.
int64_t exactness(const std::filesystem::path& file) {
  constexpr std::string_view kOrder[] = {".npy", ".gif", ".png", ".bmp", ".tiff", ".tif"};
  return std::end(kOrder) - std::ranges::find(kOrder, lower_case(file.extension().string()));
}

}  // namespace

bool is_mask_word(const std::string& word) { return std::ranges::count(kMaskWords, word) > 0; }

Pairing pair_by_name(const Files& images, const Files& all_masks) {
  const Files masks = without_other_renderings(all_masks);
  Matcher matcher(images, masks);
  matcher.match(keys_of(images, name_of, whole_name), keys_of(masks, name_of, whole_name));
  for (const auto name : {name_of, name_without_channel})
    matcher.match(keys_of(images, name, without_roles), keys_of(masks, name, without_roles));
  if (matcher.result().pairs.empty())
    matcher.match(keys_of(images, name_without_folder, without_roles),
                  keys_of(masks, name_without_folder, without_roles));
  if (!matcher.result().pairs.empty() || images.empty() || masks.empty()) return matcher.result();

  for (const auto name : {name_of, name_without_channel}) {
    matcher.match(without_shared_words(keys_of(images, name, words_of)),
                  without_shared_words(keys_of(masks, name, words_of)));
  }
  Pairing guess = matcher.result();
  guess.guessed = !guess.pairs.empty();
  return guess;
}

std::pair<Files, Files> tell_masks_apart(const Files& files) {
  Files images;
  Files masks;
  for (const auto& file : files)
    (std::ranges::any_of(words_of(name_of(file)), is_mask_word) ? masks : images).push_back(file);
  if (!images.empty() && !masks.empty()) return {images, masks};

  std::map<std::string, int64_t> least;
  for (const auto& file : files) {
    int64_t& rank = least.try_emplace(name_of(file), INT64_MAX).first->second;
    rank = std::min(rank, exactness(file));
  }
  images.clear();
  masks.clear();
  for (const auto& file : files) (exactness(file) > least.at(name_of(file)) ? masks : images).push_back(file);
  return {images, masks};
}

}  // namespace ortrain::data
