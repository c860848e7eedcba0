#include <algorithm>
#include <optional>

#include "compiler/graph/fuse.h"
#include "ops/elementwise.h"

namespace ortrain {
namespace {

// Up to this many elements a launch costs more than its work, so formulas merge even if both results are needed.
constexpr int64_t kSmall = 1 << 14;

// A broadcast or a constant: computing it in every reader is free.
bool is_trivial(const Graph& graph, const Node& node) {
  return node.as<Elementwise>()->expression.terms.size() == 1 &&
         std::ranges::all_of(node.inputs, [&](ValueId input) { return graph.dtype(input) == DType::f32; });
}

// The consumer with the producer's formula inside it, also giving the producer's outputs that are in `exposed`.
std::optional<Node> merged(const Graph& graph, const Node& producer, const Node& consumer,
                           const std::vector<ValueId>& exposed) {
  const Expression& first = producer.as<Elementwise>()->expression;
  const Elementwise& second = *consumer.as<Elementwise>();
  Expression expression;
  std::vector<ValueId> inputs;
  const auto read = [&](ValueId value) {
    const auto number = std::ranges::find(inputs, value) - inputs.begin();
    if (number == std::ssize(inputs)) inputs.push_back(value);
    return Scalar::input(expression, static_cast<int>(number)).term();
  };
  std::vector<int> terms;
  for (ValueId input : producer.inputs) terms.push_back(read(input));
  const std::vector<int> first_terms = expression.inline_terms(first, terms);
  const auto term_of = [&](ValueId value) {
    const auto output = std::ranges::find(producer.outputs, value) - producer.outputs.begin();
    return output < std::ssize(producer.outputs) ? first_terms[first.results[output]] : read(value);
  };
  terms.clear();
  for (ValueId input : consumer.inputs) terms.push_back(term_of(input));
  const std::vector<int> second_terms = expression.inline_terms(second.expression, terms);

  Node node = consumer;
  for (int result : second.expression.results) expression.results.push_back(second_terms[result]);
  for (ValueId value : exposed) {
    expression.results.push_back(term_of(value));
    node.outputs.push_back(value);
  }
  node.inputs.clear();
  for (int number : expression.prune()) node.inputs.push_back(inputs[number]);
  if (std::ssize(expression.terms) > kMaxTerms || std::ssize(node.inputs) > kMaxExpressionInputs ||
      std::ssize(node.outputs) > kMaxExpressionResults) {
    return std::nullopt;
  }
  std::vector<DType> dtypes;
  for (ValueId output : node.outputs) dtypes.push_back(graph.dtype(output));
  node.op = std::make_shared<const Elementwise>(std::move(expression), second.shape, std::move(dtypes));
  return node;
}

// The producer's outputs that others need, if the producer can run as late as node `consumer` and that pays.
std::optional<std::vector<ValueId>> outputs_to_expose(const Graph& graph, const Uses& uses, const Node& producer,
                                                      int consumer) {
  const Shape& shape = producer.as<Elementwise>()->shape;
  if (shape != graph.nodes[consumer].as<Elementwise>()->shape || producer.phase != graph.nodes[consumer].phase) {
    return std::nullopt;
  }
  std::vector<ValueId> exposed;
  for (ValueId output : producer.outputs) {
    const std::vector<int>& readers = uses.consumers[output];
    if (!readers.empty() && readers.front() < consumer) return std::nullopt;
    if (uses.escapes[output] || (!readers.empty() && readers.back() > consumer)) exposed.push_back(output);
  }
  if (!exposed.empty() && element_count(shape) > kSmall) return std::nullopt;
  return exposed;
}

// Keeps `uses` true of a graph in which node `index` becomes `node`.
void replace(Graph& graph, Uses& uses, int index, Node node) {
  for (ValueId input : graph.nodes[index].inputs) std::erase(uses.consumers[input], index);
  for (ValueId input : node.inputs) {
    std::vector<int>& readers = uses.consumers[input];
    readers.insert(std::ranges::lower_bound(readers, index), index);
  }
  for (ValueId output : node.outputs) uses.producer[output] = index;
  graph.nodes[index] = std::move(node);
}

bool merge_one_producer(Graph& graph, Uses& uses, int index) {
  for (ValueId input : graph.nodes[index].inputs) {
    const int source = uses.producer[input];
    if (source < 0 || graph.nodes[source].as<Elementwise>() == nullptr) continue;
    const Node& producer = graph.nodes[source];
    const bool copies = is_trivial(graph, producer);
    const auto exposed = copies ? std::vector<ValueId>{} : outputs_to_expose(graph, uses, producer, index);
    std::optional<Node> node = exposed ? merged(graph, producer, graph.nodes[index], *exposed) : std::nullopt;
    if (!node) continue;
    if (!copies) replace(graph, uses, source, {.op = producer.op});
    replace(graph, uses, index, std::move(*node));
    return true;
  }
  return false;
}

// A view of a small formula's result would keep that from merging with the next formula, so it waits until after them.
void delay_views(Graph& graph) {
  const Uses uses(graph);
  const auto is_small_formula = [&](int index) {
    const auto* formula = index < 0 ? nullptr : graph.nodes[index].as<Elementwise>();
    return formula != nullptr && element_count(formula->shape) <= kSmall;
  };
  std::vector<Node> ordered;
  std::vector<Node> waiting;
  for (int index = 0; index < std::ssize(graph.nodes); ++index) {
    const Node& node = graph.nodes[index];
    const bool must_wait = std::ranges::any_of(waiting, [&](const Node& view) {
      return view.phase != node.phase || std::ranges::count(node.inputs, view.outputs[0]) > 0;
    });
    if (must_wait || !(node.op->is_view() || is_small_formula(index))) {
      ordered.insert(ordered.end(), waiting.begin(), waiting.end());
      waiting.clear();
    }
    (node.op->is_view() && is_small_formula(uses.producer[node.inputs[0]]) ? waiting : ordered).push_back(node);
  }
  ordered.insert(ordered.end(), waiting.begin(), waiting.end());
  graph.nodes = std::move(ordered);
}

}  // namespace

Graph fuse_formulas(Graph graph) {
  delay_views(graph);
  Uses uses(graph);
  for (int index = 0; index < std::ssize(graph.nodes); ++index) {
    while (graph.nodes[index].as<Elementwise>() != nullptr && merge_one_producer(graph, uses, index)) {
    }
  }
  remove_dead_nodes(graph);
  return graph;
}

}  // namespace ortrain
