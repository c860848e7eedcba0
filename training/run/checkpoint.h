// A versioned, checksummed file of named tensors and texts. docs/formats.md gives the layout.
#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "runtime/atomic_file.h"
#include "runtime/tensor.h"

namespace ortrain {

struct Checkpoint {
  int64_t version = 0;
  std::map<std::string, std::string> texts;
  NamedTensors tensors;
};

// Takes one entry at a time, so that a run's whole state is never copied at once.
class CheckpointWriter {
 public:
  explicit CheckpointWriter(const std::filesystem::path& path);

  void add(const std::string& name, const Tensor& tensor);
  void add(const std::string& name, const std::string& text);
  // Until now the path holds what it held. That file, if there is one, lives on as `previous`.
  void commit(const std::filesystem::path& previous);

 private:
  void put(const void* data, size_t bytes);
  void put(int64_t number) { put(&number, sizeof number); }
  void put(const std::string& text);

  AtomicFile file_;
  std::string pending_;
  uint32_t checksum_ = 0;
};

// Throws an Error if the file is damaged or of a newer version.
Checkpoint read_checkpoint(const std::filesystem::path& path);

}  // namespace ortrain
