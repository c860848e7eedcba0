#include <algorithm>

#include "models/summary.h"
#include "runtime/error.h"

namespace ortrain {
namespace {

using Row = std::vector<std::string>;

std::string with_commas(int64_t number) {
  std::string digits = std::to_string(number);
  for (auto place = std::ssize(digits) - 3; place > 0; place -= 3) digits.insert(place, ",");
  return digits;
}

std::string format_flops(double flops) {
  if (flops == 0) return "";
  const char* prefix = " kMGTPE";
  for (; flops >= 999.5 && prefix[1] != '\0'; ++prefix) flops /= 1000;
  return text("{:.3g} {}", flops, *prefix);
}

std::string extents(const Shape& shape, const char* free) {
  std::string result;
  for (const int64_t extent : shape) {
    result += (result.empty() ? "" : "x") + (extent == kFreeExtent ? free : std::to_string(extent));
  }
  return shape.empty() ? "scalar" : result;
}

// Columns from `first_number` on are aligned to the right.
std::string table(const std::vector<Row>& rows, size_t first_number) {
  std::vector<size_t> widths(rows.front().size());
  for (const Row& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string result;
  for (const Row& row : rows) {
    std::string line;
    for (size_t i = 0; i < row.size(); ++i) {
      const std::string filler(widths[i] - row[i].size(), ' ');
      line += (i < first_number ? row[i] + filler : filler + row[i]) + "  ";
    }
    result += line.erase(line.find_last_not_of(' ') + 1) + '\n';
  }
  return result;
}

std::string describe(const PortSummary& port) {
  std::string line = text("'{}' {}", port.name, to_string(port.shape));
  if (!port.layout.empty()) line += " " + port.layout;
  if (port.declared != port.shape) line += ", declared as " + extents(port.declared, "?");
  return port.head.empty() ? line : line + ", after a " + port.head;
}

std::vector<Row> size_facts(const Summary& summary) {
  std::vector<Row> facts;
  constexpr const char* kAxes[] = {"depths", "heights", "widths"};
  for (size_t axis = 0; axis < summary.size_rules.size(); ++axis) {
    const SizeRule& rule = summary.size_rules[axis];
    facts.push_back({text("Valid {}", kAxes[3 - summary.size_rules.size() + axis]),
                     to_string(rule) + (rule.baked_in.empty() ? "" : ", because of " + rule.baked_in)});
  }
  const Shape& field = summary.receptive_field;
  if (!field.empty()) {
    const bool is_global = std::ranges::count(field, kFreeExtent) == std::ssize(field);
    facts.push_back({"Receptive field", is_global ? "the whole image" : extents(field, "all")});
  }
  return facts;
}

}  // namespace

std::string to_string(const SizeRule& rule) {
  if (rule.step == 0) return text("{} only", rule.least);
  if (rule.step == 1) return rule.least == 1 ? "any" : text("any from {}", rule.least);
  return rule.least == rule.step ? text("multiples of {}", rule.step) : text("{} + {}k", rule.least, rule.step);
}

std::string to_string(const Summary& summary) {
  std::vector<Row> layers{{"Layer", "Type", "Output", "Parameters", "FLOP"}};
  for (const LayerSummary& layer : summary.layers) {
    layers.push_back({layer.name, layer.type, to_string(layer.output),
                      layer.parameters > 0 ? with_commas(layer.parameters) : "", format_flops(layer.flops)});
  }
  std::vector<Row> tensors{{"Tensor", "Shape", "Trains", "Why"}};
  for (const TensorSummary& tensor : summary.tensors) {
    tensors.push_back({tensor.name, to_string(tensor.shape), tensor.trains ? "yes" : "no", tensor.reason});
  }
  std::vector<Row> facts{
      {"Written by", text("{}, opset {}", summary.producer.empty() ? "unknown" : summary.producer, summary.opset)}};
  for (const PortSummary& port : summary.inputs) facts.push_back({"Input", describe(port)});
  for (const PortSummary& port : summary.outputs) facts.push_back({"Output", describe(port)});
  facts.push_back({"Parameters", text("{}, of which {} train", with_commas(summary.parameters),
                                      with_commas(summary.trainable_parameters))});
  if (summary.flops > 0) facts.push_back({"Forward pass", format_flops(summary.flops) + "FLOP"});
  std::ranges::copy(size_facts(summary), std::back_inserter(facts));

  std::string result = table(layers, 3) + '\n' + table(tensors, 4) + '\n' + table(facts, 2);
  for (const std::string& note : summary.notes) result += '\n' + note + '\n';
  return result;
}

}  // namespace ortrain
