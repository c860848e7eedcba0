#include "tests/cli/workbench.h"

#include <onnx/defs/parser.h>

#include <fstream>
#include <set>
#include <sstream>

#include "cli/command_line.h"
#include "data/cases/image_set.h"
#include "data/output/writer.h"
#include "runtime/atomic_file.h"
#include "runtime/words.h"

namespace ortrain::testing {

Workbench::Workbench() { std::filesystem::current_path(folder_.path()); }
Workbench::~Workbench() { std::filesystem::current_path(former_); }

Outcome Workbench::attempt(const std::string& call) {
  std::vector<std::string> words = split_at(' ', call);
  const std::set<std::string> runners = {"train", "eval", "infer", "optimize", "profile"};
  if (runners.contains(words.front())) words.insert(words.begin() + 1, {"--devices", "cpu:0"});
  std::ostringstream out;
  std::ostringstream err;
  const int status = run_command_line(words, {out, err});
  return {status, out.str(), err.str()};
}

nlohmann::json Workbench::run(const std::string& call) {
  const Outcome outcome = attempt(call + " --json");
  if (outcome.status != 0) throw std::runtime_error(call + "\n" + outcome.err);
  return nlohmann::json::parse(outcome.out);
}

void Workbench::expect_refusal(const std::string& call, int status, std::initializer_list<std::string_view> words) {
  const Outcome outcome = attempt(call);
  EXPECT_EQ(outcome.status, status) << call << "\n" << outcome.err;
  for (const std::string_view word : words)
    EXPECT_NE(outcome.err.find(word), std::string::npos) << word << " in " << outcome.err;
}

void Workbench::write_model(const std::string& file, const std::string& graph) {
  onnx::ModelProto model;
  const std::string source = R"(<ir_version: 8, opset_import: ["" : 17]> )" + graph;
  const auto status = onnx::OnnxParser::Parse(model, source.c_str());
  ASSERT_TRUE(status.IsOK()) << status.ErrorMessage();
  write_file(file, model.SerializeAsString());
}

void Workbench::write_npy(const std::string& file, const Tensor& tensor) {
  data::write_all(data::Raster(tensor), *data::create_npy(file, tensor.shape()));
}

Tensor Workbench::read_npy(const std::string& file) { return data::open_npy(file).read(); }

Tensor Workbench::read_image(const std::string& file) {
  return data::values_of(data::open_images(file, {}).front().open()).read();
}

std::string Workbench::bytes_of(const std::string& file) {
  return (std::ostringstream() << std::ifstream(file).rdbuf()).str();
}

}  // namespace ortrain::testing
