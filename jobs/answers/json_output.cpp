#include "jobs/answers/json_output.h"

#include <nlohmann/json.hpp>

namespace ortrain {
namespace {

void add_scores(Json& json, const ClassScores& scores) {
  json["iou"] = scores.iou;
  json["dice"] = scores.dice;
  json["soft_iou"] = scores.soft_iou;
  json["accuracy"] = scores.accuracy;
}

Json scores_json(const Scores& scores, const std::vector<std::string>& class_names) {
  Json json = {{"samples", scores.samples}, {"loss", scores.loss}};
  if (scores.psnr) json["psnr"] = *scores.psnr;
  if (scores.overall) add_scores(json, *scores.overall);
  if (scores.foreground) add_scores(json["foreground"], *scores.foreground);
  for (size_t c = 0; c < scores.classes.size(); ++c) {
    add_scores(json["classes"].emplace_back(Json{{"name", class_names.at(c)}}), scores.classes[c]);
  }
  return json;
}

Json extents_json(const Shape& shape) {
  Json json = Json::array();
  for (const int64_t extent : shape) json.push_back(extent == kFreeExtent ? Json() : Json(extent));
  return json;
}

template <typename T, typename Convert>
Json list_json(const std::vector<T>& items, Convert convert) {
  Json json = Json::array();
  for (const T& item : items) json.push_back(convert(item));
  return json;
}

Json port_json(const PortSummary& port) {
  return {{"name", port.name},
          {"layout", port.layout},
          {"declared", extents_json(port.declared)},
          {"shape", port.shape},
          {"head", port.head}};
}

Json layer_json(const LayerSummary& layer) {
  return {{"name", layer.name},
          {"type", layer.type},
          {"shape", layer.output},
          {"parameters", layer.parameters},
          {"flops", layer.flops}};
}

Json tensor_json(const TensorSummary& tensor) {
  return {{"name", tensor.name}, {"shape", tensor.shape}, {"trains", tensor.trains}, {"reason", tensor.reason}};
}

Json rule_json(const SizeRule& rule) {
  return {{"least", rule.least}, {"step", rule.step}, {"baked_in", rule.baked_in}};
}

Json device_json(const DeviceInfo& device) {
  return {{"name", device.name},
          {"model", device.model},
          {"memory_bytes", device.memory_bytes},
          {"precisions", list_json(device.precisions, [](Precision precision) { return name_of(precision); })}};
}

Json device_plan_json(const DevicePlan& device) {
  return {{"name", device.name},
          {"planned_bytes", device.planned_bytes},
          {"flops", device.flops},
          {"budget_bytes", device.budget_bytes},
          {"host_bytes", device.host_bytes},
          {"host_calls", device.host_calls},
          {"disk_bytes", device.disk_bytes},
          {"sent_bytes", device.sent_bytes},
          {"moved_bytes", device.moved_bytes},
          {"tiles", device.tiles}};
}

Json steps_json(int64_t steps, double loss, double step_seconds, const Plan& plan) {
  Json json = {{"steps", steps}, {"loss", loss}, {"step_seconds", step_seconds}};
  json.update(plan_json(plan));
  return json;
}

}  // namespace

std::string dump(const Json& json) { return json.dump(-1, ' ', false, Json::error_handler_t::replace); }

Json plan_json(const Plan& plan) {
  return {{"strategy", name_of(plan.strategy)},
          {"mesh", plan.mesh},
          {"devices", list_json(plan.devices, device_plan_json)}};
}

std::string to_json(const TrainResult& result, const std::vector<std::string>& class_names) {
  Json json = steps_json(result.steps, result.loss, result.step_seconds, result.plan);
  json["data_wait"] = result.data_wait;
  json["stopped_early"] = result.end == TrainResult::End::stopped_early;
  json["interrupted"] = result.end == TrainResult::End::interrupted;
  for (const EpochRecord& epoch : result.history) {
    json["epochs"] = epoch.epoch;
    if (&epoch == &result.history.back()) json["training"] = scores_json(epoch.training, class_names);
    if (epoch.validation) json["validation"] = scores_json(*epoch.validation, class_names);
    if (epoch.best) json["best"] = {{"epoch", epoch.epoch}, {"validation", json["validation"]}};
  }
  return dump(json);
}

std::string to_json(const Scores& scores, const std::vector<std::string>& class_names) {
  return dump(scores_json(scores, class_names));
}

std::string descent_json(int64_t steps, double loss, double step_seconds, const Plan& plan) {
  return dump(steps_json(steps, loss, step_seconds, plan));
}

std::string dry_run_json(int64_t host_bytes, const Plan& most) {
  Json json = {{"host_bytes", host_bytes}};
  json.update(plan_json(most));
  return dump(json);
}

std::string to_json(const Summary& summary, const Metadata& card) {
  return dump({{"producer", summary.producer},
               {"opset", summary.opset},
               {"inputs", list_json(summary.inputs, port_json)},
               {"outputs", list_json(summary.outputs, port_json)},
               {"parameters", summary.parameters},
               {"trainable_parameters", summary.trainable_parameters},
               {"flops", summary.flops},
               {"valid_sizes", list_json(summary.size_rules, rule_json)},
               {"receptive_field", extents_json(summary.receptive_field)},
               {"notes", summary.notes},
               {"card", card.empty() ? Json() : Json::parse(card.at(kCardKey))},
               {"layers", list_json(summary.layers, layer_json)},
               {"tensors", list_json(summary.tensors, tensor_json)}});
}

std::string to_json(const Machine& machine) {
  std::vector<DeviceInfo> devices = machine.gpus.devices;
  devices.push_back(machine.cpu);
  Json json = {{"devices", list_json(devices, device_json)},
               {"described", machine.described_gpus},
               {"versions", Json::object()}};
  for (const auto& [name, version] : machine.gpus.versions) json["versions"][name] = version;
  if (machine.gpus.devices.empty()) json["unavailable"]["cuda"] = machine.gpus.why_unavailable;
  return dump(json);
}

std::string written_json(const std::filesystem::path& out, const std::string& name, int64_t count) {
  return dump({{"out", out.string()}, {name, count}});
}

}  // namespace ortrain
