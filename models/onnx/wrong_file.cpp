#include "models/onnx/wrong_file.h"

#include <algorithm>
#include <cctype>
#include <fstream>

#include "runtime/error.h"

namespace ortrain {
namespace {

constexpr const char* kFromPyTorch = "Export the model with torch.onnx.export (see docs/from-pytorch.md)";
constexpr const char* kFromKeras =
    "Export the model with tf2onnx or model.export(..., format=\"onnx\") (see docs/from-keras.md)";

std::string first_bytes(const std::filesystem::path& file) {
  std::ifstream stream(file, std::ios::binary);
  if (!stream) fail("the file cannot be read: check its permissions");
  std::string head(512, '\0');
  stream.read(head.data(), std::ssize(head));
  head.resize(stream.gcount());
  return head;
}

bool is_web_page(std::string head) {
  std::ranges::transform(head, head.begin(), [](unsigned char c) { return std::tolower(c); });
  const size_t start = head.find_first_not_of(" \t\r\n\xef\xbb\xbf");
  return start != std::string::npos && head[start] == '<' &&
         (head.find("<html") != std::string::npos || head.find("<!doctype") != std::string::npos);
}

}  // namespace

void refuse_wrong_file(const std::filesystem::path& file) {
  std::error_code ignored;
  if (std::filesystem::is_directory(file, ignored)) {
    if (std::filesystem::exists(file / "saved_model.pb", ignored)) {
      fail("this is a TensorFlow SavedModel, not ONNX. {}", kFromKeras);
    }
    fail("this is a folder. Name the .onnx file itself");
  }
  if (!std::filesystem::exists(file, ignored)) fail("there is no such file");
  if (!std::filesystem::is_regular_file(file, ignored)) fail("this is not a regular file");

  const std::string head = first_bytes(file);
  const auto holds = [&](std::string_view words) { return head.find(words) != std::string::npos; };
  const bool is_zip = head.starts_with("PK\x03\x04");
  if (head.empty()) fail("the file is empty (0 bytes). Download or export it again");
  if (head.starts_with("version https://git-lfs")) {
    fail("this is a Git LFS pointer, not the model. Fetch the real file with `git lfs pull`");
  }
  if (is_web_page(head))
    fail("this is a web page (HTML), not a model. Download it again, from the link to the raw file");
  if (head.starts_with("\x89HDF")) fail("this is a Keras HDF5 file, not ONNX. {}", kFromKeras);
  if (is_zip && (file.extension() == ".keras" || holds("metadata.json") || holds("config.json"))) {
    fail("this is a Keras archive, not ONNX. {}", kFromKeras);
  }
  const bool is_pickle = head.starts_with("\x80\x02") || head.starts_with("\x80\x04");
  if (is_pickle || (is_zip && (holds(".pkl") || file.extension() == ".pt" || file.extension() == ".pth"))) {
    fail("this is a PyTorch checkpoint, not ONNX. {}", kFromPyTorch);
  }
  if (head.find("{\"") == 8) fail("this is a safetensors file, which has weights but no graph. {}", kFromPyTorch);
  if (is_zip || head.starts_with("\x1f\x8b")) fail("this is a compressed archive. Unpack the .onnx file first");
  if (head.find("TFL3") == 4) fail("this is a TensorFlow Lite model, not ONNX. {}", kFromKeras);
}

}  // namespace ortrain
