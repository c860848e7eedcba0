// The images in a folder, by their names.
#pragma once

#include <filesystem>
#include <vector>

namespace ortrain::data {

using Files = std::vector<std::filesystem::path>;

// The name without its extension, of which .nii.gz and .ome.tif are one each.
std::string stem_of(const std::filesystem::path& file);
// A Zarr store is an image, and no folder of them.
bool is_folder_of_images(const std::filesystem::path& path);

// The images of a folder in natural order, without hidden files, annotations and other litter. If it has none itself,
// those of the folders inside it. Never empty.
Files list_image_files(const std::filesystem::path& folder);

// The files of one image: one, or one for each channel.
struct Entry {
  Files files;
  // Below the folder that was given, and without the number of a channel: "aachen/a_1.png".
  std::filesystem::path name;
};
using Entries = std::vector<Entry>;

// An entry for each image of a folder, or for a file.
Entries entries_at(const std::filesystem::path& path);
// Joins nnU-Net's case_0000, case_0001 and so on, if all names end so and some case has exactly `channels` of them; 0
// stands for as many as the most have. Otherwise they may as well be frames, and stay as they are.
Entries join_channels(Entries entries, int64_t channels);

}  // namespace ortrain::data
