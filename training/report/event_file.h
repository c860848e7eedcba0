// TensorBoard's event files: checksummed records, each an Event message of TensorFlow's.
#pragma once

#include <filesystem>
#include <fstream>

#include "training/report/measures.h"

namespace ortrain {

class EventFile {
 public:
  // A new file in `folder`. TensorBoard drops what earlier files there hold from `first_step` on.
  EventFile(const std::filesystem::path& folder, int64_t first_step);

  void add_scalars(int64_t step, const std::vector<Measure>& measures);
  void add_image(int64_t step, const std::string& tag, const std::string& png, int64_t height, int64_t width);
  // Throws an Error if anything could not be written.
  void flush();

 private:
  void add_event(int64_t step, const std::string& what);

  std::filesystem::path path_;
  std::ofstream stream_;
};

// CRC-32C, rotated and offset as these records want it.
uint32_t masked_crc32c(std::string_view bytes);

}  // namespace ortrain
