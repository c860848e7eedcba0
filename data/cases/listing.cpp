#include "data/cases/listing.h"

#include <algorithm>
#include <map>

#include "data/cases/pairing.h"
#include "data/formats/readers.h"
#include "runtime/error.h"
#include "runtime/words.h"

namespace ortrain::data {
namespace {

namespace fs = std::filesystem;

constexpr int kMostNesting = 8;
constexpr size_t kChannelLetters = 5;  // "_0000"

bool is_litter(const std::string& name) {
  const std::string lower = lower_case(name);
  const auto ends_with = [&](const char* ending) { return lower.ends_with(ending); };
  return name.starts_with('.') || name == "__MACOSX" ||
         std::ranges::any_of(std::array{".ovr", ".msk", ".bak", ".tmp", "~"}, ends_with);
}

// Such folders hold different things, and must not be taken for one set.
bool names_a_part(const std::string& folder) {
  constexpr std::string_view kParts[] = {"train",   "training", "val",      "valid",    "validation", "test",
                                         "testing", "imagestr", "imagests", "labelstr", "labelsts"};
  return std::ranges::count(kParts, lower_case(folder)) > 0 || is_mask_word(lower_case(folder));
}

struct Contents {
  std::vector<std::string> images;
  std::vector<std::string> folders;
};

// A file that is named as an image counts even if it is none, so that it is reported and not passed over.
Contents contents_of(const fs::path& folder) {
  std::error_code error;
  const fs::directory_iterator entries(folder, error);
  if (error) fail("cannot read the folder '{}': {}. Check the path.", folder.string(), error.message());
  Contents contents;
  for (const fs::directory_entry& entry : entries) {
    const std::string name = entry.path().filename().string();
    if (is_litter(name)) continue;
    if (is_image(entry.path())) {
      contents.images.push_back(name);
    } else if (entry.is_directory(error)) {
      contents.folders.push_back(name);
    }
  }
  // Arrays and tables that lie beside images are notes on them.
  const auto is_container = [](const std::string& name) { return name.ends_with(".npz") || name.ends_with(".h5"); };
  if (!std::ranges::all_of(contents.images, is_container)) std::erase_if(contents.images, is_container);
  std::ranges::sort(contents.images, natural_less);
  std::ranges::sort(contents.folders, natural_less);
  return contents;
}

void collect(const fs::path& folder, int depth, Files& files) {
  const Contents contents = contents_of(folder);
  for (const std::string& name : contents.images) files.push_back(folder / name);
  if (!contents.images.empty()) return;
  if (depth == 0 && std::ranges::any_of(contents.folders, names_a_part)) {
    fail(
        "there are no images in the folder '{}' itself, and those inside it hold different things. Give one of them "
        "({}).",
        folder.string(), listing(contents.folders));
  }
  for (const std::string& name : contents.folders) {
    if (depth == kMostNesting)
      fail("'{}' is nested beyond the limit of {} folders. Give one further in.", (folder / name).string(),
           kMostNesting);
    collect(folder / name, depth + 1, files);
  }
}

std::optional<int64_t> channel_of(const fs::path& name) {
  const std::string stem = stem_of(name);
  if (stem.size() <= kChannelLetters || stem[stem.size() - kChannelLetters] != '_') return std::nullopt;
  return to_number<uint16_t>(std::string_view(stem).substr(stem.size() - kChannelLetters + 1));
}

fs::path with_ending(const fs::path& name, const std::string& ending) {
  const std::string stem = stem_of(name);
  return name.parent_path() / (stem.substr(0, stem.size() - kChannelLetters) + ending + extension_of(name));
}

}  // namespace

std::string stem_of(const fs::path& file) {
  const std::string name = file.filename().string();
  return name.substr(0, name.size() - extension_of(file).size());
}

bool is_folder_of_images(const fs::path& path) {
  std::error_code error;
  return fs::is_directory(path, error) && !is_image(path);
}

Files list_image_files(const fs::path& folder) {
  Files files;
  collect(folder, 0, files);
  if (files.empty())
    fail("there are no images in the folder '{}'. Give a folder of such files: {}.", folder.string(),
         readable_formats());
  return files;
}

Entries entries_at(const fs::path& path) {
  if (std::error_code error; !fs::exists(path, error))
    fail("there is no file or folder '{}'. Check the path.", path.string());
  if (!is_folder_of_images(path)) {
    const fs::path file = path.has_filename() ? path : path.parent_path();
    return {{{file}, file.filename()}};
  }
  Entries entries;
  for (const fs::path& file : list_image_files(path)) entries.push_back({{file}, file.lexically_relative(path)});
  return entries;
}

Entries join_channels(Entries entries, int64_t channels) {
  std::map<fs::path, std::map<int64_t, fs::path>> cases;
  int64_t most = 0;
  for (const Entry& entry : entries) {
    const std::optional<int64_t> channel = channel_of(entry.name);
    if (!channel) return entries;
    cases[with_ending(entry.files.front(), "")][*channel] = entry.files.front();
    most = std::max(most, *channel + 1);
  }
  // One file that was named alone stands for its case.
  if (entries.size() == 1 && most == 1) {
    const auto sibling = [&](int64_t channel) {
      return with_ending(entries.front().files.front(), text("_{:04}", channel));
    };
    for (std::error_code error; most <= channels && channels > 1 && fs::exists(sibling(most), error); ++most)
      cases.begin()->second[most] = sibling(most);
  }
  if (channels != 0 && most != channels) return entries;
  Entries joined;
  for (const Entry& entry : entries) {
    const std::map<int64_t, fs::path>& files = cases.at(with_ending(entry.files.front(), ""));
    if (std::ssize(files) < most) {
      fail(
          "'{}' has only {} of the {} channels _0000 to _{:04}. Add the files that it lacks, or take it out of the "
          "set.",
          entry.files.front().string(), files.size(), most, most - 1);
    }
    if (channel_of(entry.name) != 0) continue;
    joined.push_back({.name = with_ending(entry.name, "")});
    for (const auto& [channel, file] : files) joined.back().files.push_back(file);
  }
  return joined;
}

}  // namespace ortrain::data
