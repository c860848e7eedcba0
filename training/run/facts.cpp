#include "training/run/facts.h"

#include "models/imported_model.h"
#include "runtime/error.h"
#include "runtime/random.h"

namespace ortrain {
namespace {

template <typename Number>
std::string listed(const std::vector<Number>& numbers) {
  std::string list;
  for (const Number number : numbers) list += text("{}{}", list.empty() ? "" : ",", number);
  return list.empty() ? "none" : list;
}

struct AttributeWords {
  std::string operator()(int64_t value) const { return text("{}", value); }
  std::string operator()(float value) const { return text("{}", value); }
  std::string operator()(const std::string& value) const { return value; }
  std::string operator()(const std::vector<int64_t>& values) const { return listed(values); }
  std::string operator()(const std::vector<float>& values) const { return listed(values); }
  std::string operator()(const OnnxTensor& /*value*/) const { return "tensor"; }
  std::string operator()(const std::shared_ptr<OnnxGraph>& /*value*/) const { return "graph"; }
};

// Operators, their attributes and their wiring, but no weights: those come from the checkpoint.
std::string describe_graph(const Model& model) {
  std::string words;
  for (const OnnxNode* node : model.imported().nodes) {
    words += node->type;
    for (const std::string& input : node->inputs) words += " <" + input;
    for (const std::string& output : node->outputs) words += " >" + output;
    for (const auto& [name, value] : node->attributes) {
      // Saving a model resets this one, and training pays it no heed.
      if (name != "training_mode") words += text(" {}={}", name, std::visit(AttributeWords(), value));
    }
  }
  for (const Port& output : model.outputs()) words += " " + output.name;
  return text("one of {} nodes ({})", model.imported().nodes.size(), digest_of(words));
}

// Names are for people, and may change.
std::string describe_classes(const data::Dataset& pairs) {
  std::optional<data::ClassMap> map = pairs.class_map();
  if (!map) return "none";
  for (data::ClassMap::Class& entry : map->classes) entry.name.clear();
  return text("'{}'", map->describe(SIZE_MAX));
}

}  // namespace

std::string digest_of(std::string_view bytes) {
  uint64_t digest = 0;
  for (const char letter : bytes) digest = subkey(digest, static_cast<uint8_t>(letter));
  return text("digest {:016x}", digest);
}

Facts facts_of(const Model& model, const OpenData& training, const std::optional<OpenData>& validation, int64_t batch) {
  Facts facts = {{kGraphFact, describe_graph(model)}, {kClassesFact, describe_classes(training.examples.pairs)}};
  if (!training.stream) {
    facts[kTrainingSamplesFact] = text("{}", training.known_samples());
    facts[kBatchFact] = text("{}", batch);
  }
  if (!validation || !validation->stream)
    facts[kValidationSamplesFact] = text("{}", validation ? validation->known_samples() : 0);
  return facts;
}

}  // namespace ortrain
