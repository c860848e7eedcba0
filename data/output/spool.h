// The pixels of a picture that is not yet written.
#pragma once

#include "data/formats/encoders.h"

namespace ortrain::data {

// They wait in memory if the picture is small, else in a nameless file beside the result. Regions have all channels,
// and those that do not overlap may be put from several threads.
class Spool {
 public:
  Spool(std::filesystem::path result, Shape shape, int element_bytes);
  ~Spool();
  Spool(const Spool&) = delete;
  Spool& operator=(const Spool&) = delete;

  void put(const Region& region, const uint8_t* bytes);
  std::vector<uint8_t> fetch(const Region& region) const;
  // Gives the space of some whole rows back.
  void release(const Region& rows) const;
  Level level() const {
    return {shape_, [this](const Region& region) { return fetch(region); }};
  }

 private:
  void require_io(bool done) const;

  std::filesystem::path result_;
  Shape shape_;
  int element_bytes_;
  std::vector<uint8_t> memory_;
  int file_ = -1;
};

}  // namespace ortrain::data
