// A scratch folder to run the command in, as a user would.
#pragma once

#include <gtest/gtest.h>

#include <nlohmann/json.hpp>

#include "tests/support/support.h"

namespace ortrain::testing {

struct Outcome {
  int status = 0;
  std::string out;
  std::string err;
};

class Workbench : public ::testing::Test {
 protected:
  Workbench();
  ~Workbench() override;

  // The words are split at spaces. Models run on the CPU unless the call names devices.
  static Outcome attempt(const std::string& call);
  // Expects success, and gives what --json prints.
  static nlohmann::json run(const std::string& call);
  static void expect_refusal(const std::string& call, int status, std::initializer_list<std::string_view> words);

  // `graph` is in ONNX's text syntax.
  static void write_model(const std::string& file, const std::string& graph);
  static void write_npy(const std::string& file, const Tensor& tensor);
  static Tensor read_npy(const std::string& file);
  static Tensor read_image(const std::string& file);
  static std::string bytes_of(const std::string& file);

 private:
  ScratchFolder folder_;
  std::filesystem::path former_ = std::filesystem::current_path();
};

}  // namespace ortrain::testing
