// Reading and writing share a file because Protocol Buffers' headers are slow to compile.
#include "models/onnx/onnx_file.h"

#include <onnx/inliner/inliner.h>
#include <onnx/onnx_pb.h>

#include <fstream>
#include <optional>
#include <set>

#include "models/onnx/stored_tensor.h"
#include "models/onnx/wrong_file.h"
#include "runtime/atomic_file.h"
#include "runtime/error.h"

namespace ortrain {
namespace {

constexpr int64_t kMaxNodes = 1'000'000;
constexpr int kMaxFunctionDepth = 64;

bool is_standard(const std::string& domain) { return domain.empty() || domain == "ai.onnx"; }

// Counts the nodes that inlining would give, so that recursive or explosive functions never reach the inliner.
class ExpansionCounter {
 public:
  explicit ExpansionCounter(const onnx::ModelProto& model) {
    for (const onnx::FunctionProto& function : model.functions()) functions_.emplace(function.name(), &function);
  }

  void count(const google::protobuf::RepeatedPtrField<onnx::NodeProto>& nodes, int depth) {
    if (depth > kMaxFunctionDepth) fail("its functions are recursive, or nested more than {} deep", kMaxFunctionDepth);
    for (const onnx::NodeProto& node : nodes) {
      if (++total_ > kMaxNodes) fail("it has more than {} nodes", kMaxNodes);
      for (const onnx::AttributeProto& attribute : node.attribute()) {
        if (attribute.has_g()) count(attribute.g().node(), depth + 1);
        for (const onnx::GraphProto& graph : attribute.graphs()) count(graph.node(), depth + 1);
      }
      for (auto [next, end] = functions_.equal_range(node.op_type()); next != end; ++next) {
        const onnx::FunctionProto& function = *next->second;
        const bool both_standard = is_standard(function.domain()) && is_standard(node.domain());
        if ((both_standard || function.domain() == node.domain()) && function.overload() == node.overload()) {
          count(function.node(), depth + 1);
        }
      }
    }
  }

 private:
  std::multimap<std::string, const onnx::FunctionProto*> functions_;
  int64_t total_ = 0;
};

void inline_functions(onnx::ModelProto& model) {
  ExpansionCounter(model).count(model.graph().node(), 0);
  if (model.functions().empty()) return;
  try {
    onnx::inliner::InlineLocalFunctions(model);
  } catch (const std::exception& error) {
    fail("its local functions cannot be inlined: {}", error.what());
  }
}

template <typename Field>
std::string pack(const Field& field, size_t element_bytes) {
  std::string bytes;
  for (const auto& element : field) bytes.append(reinterpret_cast<const char*>(&element), element_bytes);
  return bytes;
}

// Leaves the message without them, so that the weights are never held twice.
std::string take_bytes(onnx::TensorProto& proto, ElementType type) {
  using enum ElementType;
  if (proto.has_raw_data()) return std::move(*proto.mutable_raw_data());
  if (type == float32) return pack(proto.float_data(), sizeof(float));
  if (type == float64) return pack(proto.double_data(), sizeof(double));
  if (type == int64) return pack(proto.int64_data(), sizeof(int64_t));
  if (type == uint32 || type == uint64) return pack(proto.uint64_data(), stored_size(type));
  return pack(proto.int32_data(), stored_size(type));
}

OnnxTensor read_tensor(onnx::TensorProto& proto, const std::filesystem::path& folder) try {
  const ElementType type = element_type(proto.data_type());
  const Shape shape(proto.dims().begin(), proto.dims().end());
  if (proto.data_location() != onnx::TensorProto::EXTERNAL) {
    return onnx_tensor(decode_elements(take_bytes(proto, type), shape, type), type);
  }
  std::map<std::string, std::string> keys;
  for (const auto& entry : proto.external_data()) keys[entry.key()] = entry.value();
  return onnx_tensor(read_external_elements(folder, keys, shape, type), type);
} catch (const Error& error) {
  fail("tensor '{}': {}", proto.name(), error.what());
}

OnnxPort read_port(const onnx::ValueInfoProto& proto) {
  const onnx::TypeProto::Tensor& type = proto.type().tensor_type();
  OnnxPort port{.name = proto.name(), .has_shape = type.has_shape()};
  if (type.elem_type() != 0) port.type = element_type(type.elem_type());
  for (const auto& axis : type.shape().dim()) port.shape.push_back(axis.dim_value() > 0 ? axis.dim_value() : -1);
  return port;
}

OnnxGraph read_graph(onnx::GraphProto& proto, const std::filesystem::path& folder);

std::optional<Attribute> read_attribute(onnx::AttributeProto& proto, const std::filesystem::path& folder) {
  switch (proto.type()) {
    case onnx::AttributeProto::INT:
      return proto.i();
    case onnx::AttributeProto::FLOAT:
      return proto.f();
    case onnx::AttributeProto::STRING:
      return proto.s();
    case onnx::AttributeProto::INTS:
      return std::vector<int64_t>(proto.ints().begin(), proto.ints().end());
    case onnx::AttributeProto::FLOATS:
      return std::vector<float>(proto.floats().begin(), proto.floats().end());
    case onnx::AttributeProto::TENSOR:
      return read_tensor(*proto.mutable_t(), folder);
    case onnx::AttributeProto::GRAPH:
      return std::make_shared<OnnxGraph>(read_graph(*proto.mutable_g(), folder));
    case onnx::AttributeProto::UNDEFINED:
      fail("the attribute '{}' has no type", proto.name());
    default:
      return std::nullopt;
  }
}

OnnxNode read_node(onnx::NodeProto& proto, const std::filesystem::path& folder) {
  OnnxNode node{.type = proto.op_type(),
                .name = proto.name(),
                .inputs = {proto.input().begin(), proto.input().end()},
                .outputs = {proto.output().begin(), proto.output().end()},
                .domain = is_standard(proto.domain()) ? "" : proto.domain()};
  for (int i = proto.attribute_size() - 1; i >= 0; --i) {
    if (std::optional<Attribute> value = read_attribute(*proto.mutable_attribute(i), folder)) {
      node.attributes.emplace(proto.attribute(i).name(), std::move(*value));
      proto.mutable_attribute()->SwapElements(i, proto.attribute_size() - 1);
      proto.mutable_attribute()->RemoveLast();
    }
  }
  proto.clear_input();
  proto.clear_output();
  node.remainder = proto.SerializeAsString();
  return node;
}

void read_origin(const onnx::ValueInfoProto& info, OnnxGraph& graph) {
  const auto found = graph.initializers.find(info.name());
  if (found == graph.initializers.end()) return;
  for (const auto& entry : info.metadata_props()) {
    if (entry.key() != "pkg.torch.export.graph_signature.InputSpec.kind") continue;
    found->second.origin = entry.value() == "PARAMETER" ? Origin::parameter : Origin::buffer;
  }
}

OnnxGraph read_graph(onnx::GraphProto& proto, const std::filesystem::path& folder) {
  if (!proto.sparse_initializer().empty()) fail("sparse initializers are not supported: export dense weights");
  OnnxGraph graph;
  for (onnx::TensorProto& tensor : *proto.mutable_initializer()) {
    if (!graph.initializers.emplace(tensor.name(), read_tensor(tensor, folder)).second) {
      fail("two initializers are called '{}'", tensor.name());
    }
  }
  for (onnx::NodeProto& node : *proto.mutable_node()) graph.nodes.push_back(read_node(node, folder));
  for (const onnx::ValueInfoProto& input : proto.input()) {
    read_origin(input, graph);
    if (!graph.initializers.contains(input.name())) graph.inputs.push_back(read_port(input));
  }
  for (const onnx::ValueInfoProto& output : proto.output()) graph.outputs.push_back(read_port(output));
  for (const onnx::ValueInfoProto& info : proto.value_info()) read_origin(info, graph);
  proto.clear_initializer();
  proto.clear_node();
  graph.remainder = proto.SerializeAsString();
  return graph;
}

void write_port(const OnnxPort& port, onnx::ValueInfoProto& proto) {
  proto.set_name(port.name);
  onnx::TypeProto::Tensor& type = *proto.mutable_type()->mutable_tensor_type();
  type.set_elem_type(static_cast<int>(port.type));
  if (port.has_shape) type.mutable_shape();
  for (size_t axis = 0; axis < port.shape.size(); ++axis) {
    auto& extent = *type.mutable_shape()->add_dim();
    if (port.shape[axis] >= 0) {
      extent.set_dim_value(port.shape[axis]);
    } else if (axis < port.symbols.size()) {
      extent.set_dim_param(port.symbols[axis]);
    }
  }
}

void restore(const std::string& remainder, google::protobuf::MessageLite& proto) {
  check(proto.ParseFromString(remainder), "what was kept of an ONNX message does not parse");
}

class GraphWriter {
 public:
  // Large initializers go to `external`, unless that is null.
  GraphWriter(const ElementSource& source, AtomicFile* external) : source_(source), external_(external) {}

  void write(const OnnxGraph& graph, onnx::GraphProto& proto) {
    restore(graph.remainder, proto);
    if (graph.remainder.empty()) {
      proto.set_name("graph");
      for (const OnnxPort& port : graph.inputs) write_port(port, *proto.add_input());
      for (const OnnxPort& port : graph.outputs) write_port(port, *proto.add_output());
    }
    for (const OnnxNode& node : graph.nodes) write(node, *proto.add_node());
    for (const auto& [name, tensor] : graph.initializers) write(name, tensor, *proto.add_initializer());
  }

 private:
  // Shape inference cannot look into external data, so shapes and the like stay in the model.
  static constexpr int64_t kLeastExternalBytes = 1024;

  void write(const std::string& name, const OnnxTensor& tensor, onnx::TensorProto& proto) {
    if (!name.empty()) proto.set_name(name);
    proto.set_data_type(static_cast<int>(tensor.type));
    proto.mutable_dims()->Assign(tensor.shape.begin(), tensor.shape.end());
    std::string bytes =
        tensor.elements ? encode_elements(*tensor.elements, tensor.type) : encode_elements(source_(name), tensor.type);
    if (external_ == nullptr || name.empty() || bytes.size() < kLeastExternalBytes) {
      proto.set_raw_data(std::move(bytes));
      return;
    }
    proto.set_data_location(onnx::TensorProto::EXTERNAL);
    const std::map<std::string, std::string> keys{{"location", external_->target().filename().string()},
                                                  {"offset", std::to_string(external_bytes_)},
                                                  {"length", std::to_string(bytes.size())}};
    for (const auto& [key, value] : keys) {
      auto& entry = *proto.add_external_data();
      entry.set_key(key);
      entry.set_value(value);
    }
    external_->append(bytes);
    external_bytes_ += std::ssize(bytes);
  }

  void write(const Attribute& value, onnx::AttributeProto& proto) {
    if (const auto* integer = std::get_if<int64_t>(&value)) {
      proto.set_type(onnx::AttributeProto::INT);
      proto.set_i(*integer);
    } else if (const auto* real = std::get_if<float>(&value)) {
      proto.set_type(onnx::AttributeProto::FLOAT);
      proto.set_f(*real);
    } else if (const auto* word = std::get_if<std::string>(&value)) {
      proto.set_type(onnx::AttributeProto::STRING);
      proto.set_s(*word);
    } else if (const auto* integers = std::get_if<std::vector<int64_t>>(&value)) {
      proto.set_type(onnx::AttributeProto::INTS);
      proto.mutable_ints()->Assign(integers->begin(), integers->end());
    } else if (const auto* reals = std::get_if<std::vector<float>>(&value)) {
      proto.set_type(onnx::AttributeProto::FLOATS);
      proto.mutable_floats()->Assign(reals->begin(), reals->end());
    } else if (const auto* tensor = std::get_if<OnnxTensor>(&value)) {
      proto.set_type(onnx::AttributeProto::TENSOR);
      write("", *tensor, *proto.mutable_t());
    } else {
      proto.set_type(onnx::AttributeProto::GRAPH);
      write(*std::get<std::shared_ptr<OnnxGraph>>(value), *proto.mutable_g());
    }
  }

  void write(const OnnxNode& node, onnx::NodeProto& proto) {
    restore(node.remainder, proto);
    proto.set_op_type(node.type);
    if (!node.name.empty()) proto.set_name(node.name);
    if (!node.domain.empty()) proto.set_domain(node.domain);
    proto.mutable_input()->Assign(node.inputs.begin(), node.inputs.end());
    proto.mutable_output()->Assign(node.outputs.begin(), node.outputs.end());
    for (const auto& [name, value] : node.attributes) {
      onnx::AttributeProto& attribute = *proto.add_attribute();
      attribute.set_name(name);
      write(value, attribute);
    }
  }

  const ElementSource& source_;
  AtomicFile* external_;
  int64_t external_bytes_ = 0;
};

// Before version 4 of the format, every initializer had to be an input as well.
void list_initializers_as_inputs(const OnnxGraph& graph, onnx::GraphProto& proto) {
  std::set<std::string> listed;
  for (const onnx::ValueInfoProto& input : proto.input()) listed.insert(input.name());
  for (const auto& [name, tensor] : graph.initializers) {
    if (!listed.contains(name)) write_port({name, tensor.type, true, tensor.shape}, *proto.add_input());
  }
}

onnx::ModelProto envelope_of(const OnnxModel& model) {
  onnx::ModelProto proto;
  restore(model.remainder, proto);
  if (model.remainder.empty()) {
    proto.set_ir_version(onnx::IR_VERSION_2021_7_30);
    proto.set_producer_name(model.producer);
    onnx::OperatorSetIdProto& opset = *proto.add_opset_import();
    opset.set_domain("");
    opset.set_version(model.opset);
  }
  for (const auto& [key, value] : model.metadata) {
    auto& entry = *proto.add_metadata_props();
    entry.set_key(key);
    entry.set_value(value);
  }
  return proto;
}

}  // namespace

namespace {

// `folder` is where external data lie.
OnnxModel model_of(onnx::ModelProto& proto, bool is_parsed, const std::filesystem::path& folder) {
  if (!is_parsed || !proto.has_graph()) {
    fail("the file is truncated or corrupt, or is not an ONNX model. Download or export it again");
  }
  inline_functions(proto);

  OnnxModel model{.producer = proto.producer_name(), .producer_version = proto.producer_version()};
  for (const onnx::OperatorSetIdProto& opset : proto.opset_import()) {
    if (is_standard(opset.domain())) model.opset = opset.version();
  }
  if (proto.opset_import().empty())
    fail("it names no operator set: the file is incomplete. Download or export it again");
  for (const auto& entry : proto.metadata_props()) model.metadata[entry.key()] = entry.value();
  model.graph = read_graph(*proto.mutable_graph(), folder);
  proto.clear_graph();
  proto.clear_metadata_props();
  model.remainder = proto.SerializeAsString();
  return model;
}

onnx::ModelProto proto_of(const OnnxModel& model, const ElementSource& source, AtomicFile* external) {
  onnx::ModelProto proto = envelope_of(model);
  GraphWriter(source, external).write(model.graph, *proto.mutable_graph());
  if (proto.ir_version() < 4) list_initializers_as_inputs(model.graph, *proto.mutable_graph());
  return proto;
}

}  // namespace

OnnxModel read_onnx(const std::filesystem::path& file) {
  refuse_wrong_file(file);
  std::ifstream stream(file, std::ios::binary);
  onnx::ModelProto proto;
  return model_of(proto, proto.ParseFromIstream(&stream), file.has_parent_path() ? file.parent_path() : ".");
}

OnnxModel parse_onnx(std::string_view bytes) {
  onnx::ModelProto proto;
  // No file lies below that path.
  return model_of(proto, proto.ParseFromString(bytes), "/dev/null");
}

std::string serialise_onnx(const OnnxModel& model) {
  const onnx::ModelProto proto = proto_of(model, {}, nullptr);
  if (proto.ByteSizeLong() > kMaxEmbeddedBytes) fail("the model is over 2 GB, and does not fit one file.");
  return proto.SerializeAsString();
}

void write_onnx(const std::filesystem::path& file, const OnnxModel& model, const ElementSource& source,
                int64_t most_embedded) {
  int64_t weight_bytes = 0;
  for (const auto& [name, tensor] : model.graph.initializers) weight_bytes += stored_bytes(tensor.shape, tensor.type);
  std::optional<AtomicFile> external;
  if (weight_bytes > most_embedded) external.emplace(file.string() + ".data");

  const onnx::ModelProto proto = proto_of(model, source, external ? &*external : nullptr);

  AtomicFile target(file);
  if (!proto.SerializeToFileDescriptor(target.descriptor())) {
    fail("cannot write {}: is there space left on the disk?", file.string());
  }
  if (external) external->commit();
  target.commit();
}

}  // namespace ortrain
