#include "data/cases/case.h"

#include <algorithm>

#include "data/cases/dataset.h"
#include "data/cases/folded_name.h"
#include "data/cases/pairing.h"
#include "data/formats/readers.h"
#include "runtime/error.h"
#include "runtime/words.h"

namespace ortrain::data {
namespace {

namespace fs = std::filesystem;

std::string list_names(const Files& files) {
  std::vector<std::string> names;
  for (const fs::path& file : files) names.push_back(file.string());
  return listing(names, 20);
}

// Entries by the names under which they are paired.
class Side {
 public:
  explicit Side(const Entries& entries) {
    for (const Entry& entry : entries) {
      names_.push_back(entry.name);
      entries_[entry.name] = entry;
    }
  }
  const Files& names() const { return names_; }
  const Entry& operator[](const fs::path& name) const { return entries_.at(name); }

 private:
  Files names_;
  std::map<fs::path, Entry> entries_;
};

Entries only(const Entries& entries, const Files& names) {
  const Side side(entries);
  Entries kept;
  for (const fs::path& name : names) kept.push_back(side[name]);
  return kept;
}

class CaseOpener {
 public:
  CaseOpener(const DatasetOptions& options, std::vector<std::string>& warnings)
      : options_(options), warnings_(warnings) {}

  std::vector<Case> open(const fs::path& image_path, const fs::path& target_path) const {
    Entries images = entries_at(image_path);
    Entries targets = entries_at(target_path);
    const bool are_the_same = fs::equivalent(image_path, target_path);
    if (!is_folder_of_images(image_path) && !is_folder_of_images(target_path))
      return open(joined(images).front(), are_the_same ? joined(images).front() : targets.front());
    if (are_the_same) {
      const auto [plain, marked] = tell_masks_apart(Side(images).names());
      images = only(images, plain);
      // Targets that are values may be the images themselves, as for an autoencoder.
      targets = marked.empty() && !options_.masks ? images = joined(images) : only(targets, marked);
    }
    const Side masks(targets);
    // Numbered files are frames if each has a mask of its own, and may otherwise be channels.
    Pairing pairing = pair_by_name(Side(images).names(), masks.names());
    if (!pairing.lone_images.empty() && pairing.pairs.size() * 2 <= images.size()) {
      images = joined(images);
      pairing = pair_by_name(Side(images).names(), masks.names());
    }
    require_sound(pairing, image_path, target_path);
    const Side pictures(images);
    std::vector<Case> cases;
    for (const auto& [image, mask] : pairing.pairs)
      std::ranges::move(open(pictures[image], masks[mask]), std::back_inserter(cases));
    return cases;
  }

 private:
  Entries joined(const Entries& images) const { return with_channels_joined(images, options_.input, options_.cache); }

  void require_sound(const Pairing& pairing, const fs::path& images, const fs::path& targets) const {
    std::string lone;
    if (!pairing.lone_images.empty())
      lone += text(" Images with no mask ({}): {}.", pairing.lone_images.size(), list_names(pairing.lone_images));
    if (!pairing.lone_masks.empty())
      lone += text(" Masks with no image ({}): {}.", pairing.lone_masks.size(), list_names(pairing.lone_masks));
    if (pairing.pairs.empty() || (!lone.empty() && !options_.skip_unpaired)) {
      fail("there are unpaired files in '{}' and '{}'.{} Give an image and its mask the same name{}.", images.string(),
           targets.string(), lone, pairing.pairs.empty() ? "" : ", or leave these out with --skip-unpaired");
    }
    if (pairing.guessed && !options_.accept_guessed_pairs) {
      fail(
          "no image in '{}' is named like a mask, so the pairs would be a guess: '{}' with '{}', for example. If that "
          "is right, give --guess-pairs. Otherwise give an image and its mask the same name.",
          images.string(), pairing.pairs.front().first.string(), pairing.pairs.front().second.string());
    }
    if (!lone.empty()) warnings_.push_back("unpaired files are left out." + lone);
  }

  ImageSet open_targets(const Entry& entry, const Layout& layout, const std::vector<Stack>& images,
                        const Entry& image) const {
    std::vector<Stack> stacks = stacks_of(entry, layout, options_.cache);
    for (size_t i = 0; !options_.ignore_geometry && i < std::min(stacks.size(), images.size()); ++i) {
      if (lay_over(stacks[i], images[i])) continue;
      fail(
          "'{}' does not lie over its image '{}': by their headers they differ in position, orientation, spacing or "
          "reference system. Resample it to the image's grid or, if only its header is wrong, give --ignore-geometry.",
          entry.files.front().string(), image.files.front().string());
    }
    return items_of(entry, std::move(stacks), layout);
  }

  std::vector<Case> open(const Entry& image, const Entry& target) const {
    const std::vector<Stack> stacks = stacks_of(image, options_.input, options_.cache);
    ImageSet images = items_of(image, stacks, options_.input);
    Layout layout = options_.target;
    layout.axes = options_.input.axes;
    layout.ignores_metadata = options_.input.ignores_metadata;
    if (target.files == image.files) layout.bands = options_.input.bands;
    // Where a file does not name its axes, a mask is first taken to hold labels, and then a channel for each class.
    if (options_.masks && layout.channels != 1) {
      Layout labels = layout;
      labels.channels = 1;
      try {
        if (ImageSet set = open_targets(target, labels, stacks, image); set.size() == images.size())
          return cases_of(std::move(images), std::move(set));
      } catch (const Error&) {  // NOLINT(bugprone-empty-catch): unless the axes were the cause, it comes again.
      }
    }
    return cases_of(std::move(images), open_targets(target, layout, stacks, image));
  }

  const DatasetOptions& options_;
  std::vector<std::string>& warnings_;
};

}  // namespace

std::string Case::name() const {
  if (image.file.empty()) return text("sample {}", image.page + 1);
  return image.pages > 1 ? text("{} (page {})", image.file.string(), image.page + 1) : image.file.string();
}

std::vector<Case> cases_of(ImageSet images, ImageSet targets) {
  check(!images.empty() && !targets.empty(), "a data set of nothing");
  if (targets.size() == 1 && targets.front().shape.empty()) targets.resize(images.size(), Item(targets.front()));
  if (images.size() != targets.size()) {
    const auto source = [](const ImageSet& set) {
      return set.front().file.empty() ? "the array" : text("'{}'", set.front().file.string());
    };
    fail("{} holds {} images, but {} holds {} targets. They are paired one by one, so give as many of each.",
         source(images), images.size(), source(targets), targets.size());
  }
  std::vector<Case> cases;
  for (size_t i = 0; i < images.size(); ++i) cases.push_back({std::move(images[i]), std::move(targets[i])});
  return cases;
}

ImageSet matching(const ImageSet& first, const fs::path& path, const Layout& layout, std::shared_ptr<Cache> cache) {
  ImageSet items = open_images(path, layout, std::move(cache));
  if (!is_folder_of_images(path)) {
    if (items.size() == 1) return {first.size(), items.front()};
    if (items.size() == first.size()) return items;
    fail("'{}' holds {} samples, but the first input has {}. Give one for each, or one for all.", path.string(),
         items.size(), first.size());
  }
  // Pairing takes off an extension, and the names have none left.
  const auto name_of = [](const Item& item) { return fs::path(item.series + ".npy"); };
  const auto names_in = [&](const ImageSet& set) {
    Files names;
    for (const Item& item : set) {
      if (item.page == 0) names.push_back(name_of(item));
    }
    return names;
  };
  std::map<fs::path, const Item*> starts;
  std::map<std::string, const Item*> by_stem;
  for (const Item& item : items) {
    starts.try_emplace(name_of(item), &item);
    by_stem.try_emplace(folded_name(item.stem()), &item);
  }
  const Pairing pairing = pair_by_name(names_in(first), names_in(items));
  const std::map<fs::path, fs::path> partners(pairing.pairs.begin(), pairing.pairs.end());
  ImageSet ordered;
  for (const Item& item : first) {
    const auto partner = partners.find(name_of(item));
    const auto page = by_stem.find(folded_name(item.stem()));
    if (!pairing.guessed && partner != partners.end() && starts.at(partner->second)->pages == item.pages) {
      ordered.push_back(starts.at(partner->second)[item.page]);
    } else if (page != by_stem.end()) {
      ordered.push_back(*page->second);
    } else {
      fail("'{}' holds no file named like '{}', with as many samples. Add one.", path.string(), item.series);
    }
  }
  return ordered;
}

std::vector<Case> open_cases(const fs::path& images, const fs::path& targets, const DatasetOptions& options,
                             std::vector<std::string>& warnings) {
  return CaseOpener(options, warnings).open(images, targets);
}

}  // namespace ortrain::data
