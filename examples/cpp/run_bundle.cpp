// Runs a bundle with onnxruntime's C++ API, from plan.json alone.
//
//     run_bundle BUNDLE_DIR OUT_DIR [INPUT.bin[@1x3x224x224]]...
//
// Give one file of raw bytes for each of the plan's inputs, in order. An input whose shape isn't all numbers in the
// plan needs its shape after an @. Model output i is written, as raw bytes, to OUT_DIR/output_i.bin.

#include <onnxruntime_cxx_api.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <map>
#include <nlohmann/json.hpp>
#include <set>
#include <sstream>
#include <string>
#include <vector>

namespace fs = std::filesystem;
using nlohmann::json;

struct ElementType {
  ONNXTensorElementDataType code;
  size_t bytes;
};

// Only the model's own inputs and outputs need an entry. Any type passes between subgraphs.
ElementType element_type(const json& tensor) {
  static const std::map<std::string, ElementType> types = {
      {"float32", {ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, 4}},   {"float64", {ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE, 8}},
      {"float16", {ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16, 2}}, {"bfloat16", {ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16, 2}},
      {"int8", {ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8, 1}},       {"uint8", {ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8, 1}},
      {"int16", {ONNX_TENSOR_ELEMENT_DATA_TYPE_INT16, 2}},     {"uint16", {ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT16, 2}},
      {"int32", {ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32, 4}},     {"uint32", {ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT32, 4}},
      {"int64", {ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64, 8}},     {"uint64", {ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT64, 8}},
      {"bool", {ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL, 1}}};
  if (tensor["kind"] != "tensor" || !tensor["dtype"].is_string() || !types.count(tensor["dtype"]))
    throw std::runtime_error(tensor["name"].dump() + " is no tensor of numbers, so it has no raw form");
  return types.at(tensor["dtype"]);
}

std::vector<int64_t> shape_of(const json& tensor, const std::string& given) {
  std::vector<int64_t> shape;
  std::istringstream sizes(given);
  for (std::string size; std::getline(sizes, size, 'x');) shape.push_back(std::stoll(size));
  if (!given.empty()) return shape;
  const auto dynamic = std::runtime_error(tensor["name"].dump() + " has a dynamic shape: add one, as in x.bin@1x16");
  if (tensor["shape"].is_null()) throw dynamic;
  for (const json& size : tensor["shape"]) shape.push_back(size.is_number() ? size.get<int64_t>() : throw dynamic);
  return shape;
}

Ort::Value read_input(const json& tensor, const std::string& argument) {
  const size_t at = argument.rfind('@');
  const fs::path path = argument.substr(0, at);
  const auto shape = shape_of(tensor, at == std::string::npos ? "" : argument.substr(at + 1));
  const ElementType type = element_type(tensor);
  auto value = Ort::Value::CreateTensor(Ort::AllocatorWithDefaultOptions(), shape.data(), shape.size(), type.code);
  const size_t bytes = value.GetTensorTypeAndShapeInfo().GetElementCount() * type.bytes;
  if (fs::file_size(path) != bytes ||
      !std::ifstream(path, std::ios::binary).read(value.GetTensorMutableData<char>(), bytes))
    throw std::runtime_error(path.string() + " should hold " + std::to_string(bytes) + " bytes");
  return value;
}

void write_output(const json& tensor, const Ort::Value& value, const fs::path& path) {
  const size_t element_bytes = element_type(tensor).bytes;
  const auto info = value.GetTensorTypeAndShapeInfo();
  if (!std::ofstream(path, std::ios::binary).write(value.GetTensorData<char>(), info.GetElementCount() * element_bytes).flush())
    throw std::runtime_error("can't write " + path.string());
  std::cout << json{{"name", tensor["name"]}, {"dtype", tensor["dtype"]}, {"shape", info.GetShape()}} << "\n";
}

// A tensor with several roles has several indexes, so values are shared.
using Values = std::map<int, std::shared_ptr<Ort::Value>>;

// `live` holds the model's inputs, under negative indexes, and the tensors between subgraphs.
void run_subgraph(Ort::Session& session, const json& subgraph, Values& live, Values& outputs) {
  Ort::IoBinding binding(session);
  const auto host = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
  const std::vector<std::string> input_names = subgraph["input_names"], output_names = subgraph["output_names"];
  for (size_t i = 0; i < input_names.size(); ++i)
    binding.BindInput(input_names[i].c_str(), *live.at(subgraph["input_indexes"][i]));
  const std::set<std::string> distinct(output_names.begin(), output_names.end());
  for (const std::string& name : distinct) binding.BindOutput(name.c_str(), host);
  session.Run(Ort::RunOptions(), binding);

  std::map<std::string, std::shared_ptr<Ort::Value>> made;
  auto name = distinct.begin();
  for (Ort::Value& value : binding.GetOutputValues()) made[*name++] = std::make_shared<Ort::Value>(std::move(value));
  for (size_t i = 0; i < output_names.size(); ++i) {
    const int index = subgraph["output_indexes"][i];
    (index < 0 ? outputs : live)[index] = made.at(output_names[i]);
  }
}

void run_bundle(const fs::path& bundle, const fs::path& out, const std::vector<std::string>& input_files) {
  std::ifstream file(bundle / "plan.json");
  if (!file) throw std::runtime_error("there is no plan.json in " + bundle.string());
  const json plan = json::parse(file);
  if (plan.at("format_version") != 1) throw std::runtime_error("this program reads format version 1");
  if (input_files.size() != plan["inputs"].size()) throw std::runtime_error("give a file for each of " + plan["inputs"].dump());

  Ort::Env environment(ORT_LOGGING_LEVEL_ERROR);
  std::vector<Ort::Session> sessions;
  Values live, outputs;
  std::multimap<size_t, int> last_read_by;
  for (const json& tensor : plan["tensors"]) {
    const int index = tensor["index"];
    if (tensor["role"] == "input") live[index] = std::make_shared<Ort::Value>(read_input(tensor, input_files[-index - 1]));
    if (!tensor["readers"].empty()) last_read_by.emplace(tensor["readers"].back(), index);
  }
  for (const json& subgraph : plan["subgraphs"]) {
    // A real runtime chooses its compiler or execution provider by subgraph["device"] here.
    Ort::SessionOptions options;
    options.AddConfigEntry("session.intra_op.allow_spinning", "0");
    sessions.emplace_back(environment, (bundle / subgraph["file"].get<std::string>()).c_str(), options);
  }
  for (size_t number = 0; number < sessions.size(); ++number) {
    run_subgraph(sessions[number], plan["subgraphs"][number], live, outputs);
    for (auto [dead, end] = last_read_by.equal_range(number); dead != end; ++dead) live.erase(dead->second);
  }
  fs::create_directories(out);
  for (const json& tensor : plan["tensors"]) {
    const int index = tensor["index"];
    if (tensor["role"] == "output")
      write_output(tensor, *outputs.at(index), out / ("output_" + std::to_string(-index - 1) + ".bin"));
  }
}

int main(int count, char** words) try {
  if (count < 3) throw std::runtime_error("usage: run_bundle BUNDLE_DIR OUT_DIR [INPUT.bin[@SHAPE]]...");
  setenv("ORT_DISABLE_TELEMETRY", "1", /*overwrite=*/0);
  run_bundle(words[1], words[2], {words + 3, words + count});
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << "\n";
  return 2;
}
