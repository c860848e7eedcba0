#include <gtest/gtest.h>

#include <fstream>
#include <sstream>

#include "models/onnx/onnx_file.h"
#include "models/onnx/stored_tensor.h"
#include "models/unet.h"
#include "runtime/atomic_file.h"
#include "runtime/error.h"
#include "runtime/random.h"
#include "tests/models/text_model.h"

namespace ortrain::testing {
namespace {

std::string content_of(const std::filesystem::path& file) {
  std::ostringstream content;
  content << std::ifstream(file, std::ios::binary).rdbuf();
  return content.str();
}

void expect_refused(const std::filesystem::path& file, std::initializer_list<std::string_view> words) {
  expect_error([&] { Model{file}; }, words);
}

TEST(Files, WhatIsNoModelIsNamed) {
  const ScratchFolder folder;
  write_unet(folder / "good.onnx", {.depth = 1, .filters = 2});
  const std::pair<std::string, const char*> cases[] = {{"", "empty"},
                                                       {content_of(folder / "good.onnx").substr(0, 900), "truncated"},
                                                       {"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"},
                                                       {"\n<!DOCTYPE html><html>", "web page"},
                                                       {"PK\x03\x04....archive/data.pkl", "torch.onnx.export"},
                                                       {"PK\x03\x04....metadata.json", "Keras"},
                                                       {"\x89HDF\r\n", "HDF5"}};
  for (const auto& [content, cause] : cases) {
    write_file(folder / "bad.onnx", content);
    expect_refused(folder / "bad.onnx", {"bad.onnx", cause});
  }
  expect_refused(folder / "absent.onnx", {"no such file"});
  expect_refused(folder.path(), {"folder"});
}

TEST(Files, ExternalDataIsReadOnlyFromTheModelsFolder) {
  const ScratchFolder folder;
  std::filesystem::create_directory(folder / "inner");
  write_unet(folder / "whole.onnx", {.depth = 1, .filters = 8});
  const std::filesystem::path model = folder / "inner/parts.onnx";
  const std::filesystem::path data = folder / "inner/parts.onnx.data";
  write_onnx(model, read_onnx(folder / "whole.onnx"), {}, /*most_embedded=*/0);
  EXPECT_TRUE(is_valid_onnx(model));
  EXPECT_EQ(Model(model).take_variables(), Model(folder / "whole.onnx").take_variables());

  std::filesystem::rename(data, folder / "outer.data");
  expect_refused(model, {"parts.onnx.data", "missing"});
  std::filesystem::create_symlink(folder / "outer.data", data);
  expect_refused(model, {"outside"});
  for (const std::string& location : {std::string("../outer.data"), (folder / "outer.data").string()}) {
    expect_error([&] { read_external_elements(folder / "inner", {{"location", location}}, {1}, ElementType::float32); },
                 {"outside"});
  }
  std::filesystem::remove(data);
  write_file(data, "short");
  expect_refused(model, {"truncated"});
}

TEST(Files, IntegersOfEveryWidthKeepTheirValues) {
  const Tensor values = Tensor({3}, {-128, 0, 127}).converted(DType::i64);
  for (const ElementType type : {ElementType::int8, ElementType::int16, ElementType::int32, ElementType::int64}) {
    EXPECT_EQ(decode_elements(encode_elements(values, type), {3}, type), values);
  }
  EXPECT_EQ(decode_elements("\xff", {1}, ElementType::uint8).at(0), 255);
}

TEST(Graphs, MalformedOnesAreRefusedWithTheCause) {
  const std::pair<const char*, const char*> cases[] = {
      {"{ a = Add(x, y) y = Relu(a) }", "cycle"},
      {"{ y = Add(x, ghost) }", "'ghost'"},
      {"{ y = Relu(x) y = Neg(x) }", "twice"},
      {"<float[2,2] w = {1,2,3}> { y = MatMul(x, w) }", "'w': it holds 12 bytes"},
      {"{ [first] y = Conv(x) }", "'first' (Conv): its input 2 is missing"},
      {"<float[1,3,1,1] w = {1,2,3}> { y = Conv(x, w) }", "takes 3 channels"},
      {"{ y = MaxPool<kernel_shape=[2,2], strides=[0,1]>(x) }", "'strides' holds 0"},
      {"{ y = MaxPool<kernel_shape=2>(x) }", "wrong type"},
      {"{ p, i = MaxPool<kernel_shape=[2,2]>(x) y = Cast<to=1>(i) }", "indices"},
      {"{ y = Transpose<perm=[0,1,2,2]>(x) }", "twice"},
      {"{ y = Softmax<axis=7>(x) }", "no axis 7"},
      {"{ i = Cast<to=7>(x) y = Reshape(x, i) }", "depends on the data"},
      {"<int64[2] s = {1000000000,1000000000}> { y = ConstantOfShape(s) }", "too large"},
      {"<int64[8] p = {0,0,0,0,0,0,0,9223372036854775807}> { y = Pad(x, p) }", "cannot pad"},
      {R"({ y = local.Loop(x) } <domain: "local", opset_import: ["local" : 1]> Loop (a) => (b) { b = local.Loop(a) })",
       "recursive"}};
  for (const auto& [body, cause] : cases) {
    const std::string graph = std::string("(float[1,2,4,4] x) => (float[] y)") + body;
    expect_error([&] { load({graph}); }, {"model.onnx", cause});
  }
}

TEST(Graphs, AllUnsupportedOperatorsAreListedAtOnce) {
  const ModelText model{
      "(float[1,2] x) => (float[] y, float[] z) { [a] p = Det(x) [b] q = Det(p) [c] y = local.Magic(q) z = Neg(x) }"};
  expect_error([&] { load(model); }, {"Det, at 'a', 'b'", "Magic (domain local), at 'c'"});
  EXPECT_NO_THROW(load(model, {.outputs = {"z"}}));
}

TEST(Graphs, AFurtherOutputThatIsNotComputedIsLeftOut) {
  const Model model =
      load({"(float[1,1,2,2] x) => (float[] y, int64[] where) { y, where = MaxPool<kernel_shape=[2,2]>(x) }"});
  EXPECT_EQ(model.outputs().size(), 1);
  EXPECT_NE(model.notes().at(0).find("'where'"), std::string::npos);
}

TEST(Graphs, NodesMayComeInAnyOrder) {
  EXPECT_EQ(predict(load({"(float[1,2] x) => (float[1,2] y) { y = Neg(a) a = Add(x, x) }"}), Tensor({1, 2}, {1, 2})),
            Tensor({1, 2}, {-2, -4}));
}

TEST(Graphs, DamagedBytesGiveAModelOrAnError) {
  const ScratchFolder folder;
  write_unet(folder / "good.onnx", {.depth = 1,
                                    .filters = 1,
                                    .normalization = UNetOptions::Normalization::group,
                                    .upsampling = UNetOptions::Upsampling::linear});
  const std::string good = content_of(folder / "good.onnx");
  int refused = 0;
  for (uint64_t round = 0; round < 200; ++round) {
    std::string damaged = good;
    damaged[subkey(round, 0) % good.size()] = static_cast<char>(subkey(round, 1));
    std::ofstream(folder / "damaged.onnx", std::ios::binary) << damaged;
    try {
      Model{folder / "damaged.onnx"};
    } catch (const Error&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, 50);
}

}  // namespace
}  // namespace ortrain::testing
