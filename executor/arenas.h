// The memory of this process's devices, and the variables that live in it.
#pragma once

#include <map>

#include "compiler/program/program.h"
#include "executor/spill_file.h"

namespace ortrain {

// A variable is either in the loaded program's slots or waiting on the host. No run may be in flight during any call
// that is not const.
class Arenas {
 public:
  Arenas(Backend& backend, NamedTensors variables, std::filesystem::path spill_directory);

  // Makes room for a program, and puts its variables and constants in place. Variables that are there already stay.
  void load(std::shared_ptr<const Program> program);
  const Program* program() const { return program_.get(); }

  bool is_own(int device) const { return backend_.devices()[device].rank == backend_.rank(); }
  // A device's number among those of its process, as streams count them.
  int local_number(int device) const;
  // Null for an empty span.
  std::byte* address(const Span& span) const;
  const SpillFile& disk(int device) const { return *devices_[device].disk; }

  // Between any host memory and a device's own. They block.
  void upload(const Span& span, const void* bytes);
  void download(const Span& span, void* bytes);

  std::vector<std::string> variable_names() const;
  Tensor variable(const std::string& name);
  void set_variable(const std::string& name, Tensor value);

 private:
  struct Block {
    Memory memory;
    int64_t bytes = 0;
  };
  struct DeviceMemory {
    Block own;
    Block host;
    std::unique_ptr<SpillFile> disk;
    std::unique_ptr<Stream> stream;  // For variables and constants, which pass through `staging_`.
    int64_t persistent_bytes = 0;    // They come first in the arena.
  };

  bool must_grow(const Program& program) const;
  void evict_variables(const Program& next);
  void grow(const Program& program);
  // Gives a CPU device's pages back to the system, so that copying variables out does not raise the process's peak.
  void release_pages(int device, Range bytes);
  Stream& staging_stream(int device);

  Backend& backend_;
  std::filesystem::path spill_directory_;
  Memory staging_;
  std::vector<DeviceMemory> devices_;
  std::shared_ptr<const Program> program_;
  std::map<std::string, const VariableSlot*> resident_;
  NamedTensors waiting_;
};

}  // namespace ortrain
