// An image and all that belongs to it.
#pragma once

#include "data/cases/image_set.h"

namespace ortrain::data {

struct Case {
  Item image;
  Item target;
  std::optional<Item> weight_map;
  std::vector<Item> further;  // For the model's inputs after the first.

  std::string name() const;
  // Cases of one group stay on one side of a split. It is the image's file; each sample of an array stands alone.
  std::string group() const { return image.is_tensor ? "" : image.file.string(); }
};

// Pairs by position. A scalar target stands for every sample.
std::vector<Case> cases_of(ImageSet images, ImageSet targets);

// The samples at `path` that go with `first`, in that order. A folder is matched by name. A file holds one sample for
// all, or one for each.
ImageSet matching(const ImageSet& first, const std::filesystem::path& path, const Layout& layout,
                  std::shared_ptr<Cache> cache = {});

struct DatasetOptions;
// Pairs files by name, in two folders or in one; two single files are paired page by page. Gives no further inputs.
std::vector<Case> open_cases(const std::filesystem::path& images, const std::filesystem::path& targets,
                             const DatasetOptions& options, std::vector<std::string>& warnings);

}  // namespace ortrain::data
