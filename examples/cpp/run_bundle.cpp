// Runs a bundle, or the file that `partita export` wrote, on files of raw bytes.
//
//     run_bundle BUNDLE_DIR OUT_DIR [--plug-in PROVIDER=LIBRARY]... [INPUT.bin[@1x3x224x224]]... [--then INPUT...]...
//     run_bundle NAME.session.json OUT_DIR [--plug-in PROVIDER=LIBRARY]... [INPUT.bin[@1x3x224x224]]...
//
// Give a file for each of the model's inputs, in order, or - to leave one out. An input whose shape isn't fixed needs
// its shape after an @. Each --then starts the next step of a sequence, which carries the plan's state. The outputs
// are written to OUT_DIR/output_0.bin and onwards, and each is described by a line of JSON.

#include <cstdlib>
#include <sstream>

#include "bundle.hpp"

namespace fs = std::filesystem;
using namespace partita;
using Files = std::vector<std::string>;

Value read_input(const json& tensor, const std::string& argument) {
  const size_t at = argument.rfind('@');
  const fs::path path = argument.substr(0, at);
  Shape shape;
  if (at != std::string::npos) {
    std::istringstream sizes(argument.substr(at + 1));
    for (std::string size; std::getline(sizes, size, 'x');) shape.push_back(std::stoll(size));
  } else {
    const Error dynamic(tensor["name"].dump() + " has a dynamic shape: add one, as in x.bin@1x16");
    if (tensor["shape"].is_null()) throw dynamic;
    for (const json& size : tensor["shape"])
      shape.push_back(size.is_number() && size >= 0 ? size.get<int64_t>() : throw dynamic);
  }
  Value value = zeros(tensor, shape);
  const size_t bytes = value->GetTensorSizeInBytes();
  if (fs::file_size(path) != bytes ||
      !std::ifstream(path, std::ios::binary).read(value->GetTensorMutableData<char>(), bytes))
    throw Error(path.string() + " should hold " + std::to_string(bytes) + " bytes");
  return value;
}

Values read_inputs(const std::vector<json>& tensors, const Files& files) {
  if (files.size() > tensors.size()) throw Error("the model has only " + std::to_string(tensors.size()) + " inputs");
  Values inputs;
  for (size_t at = 0; at < files.size(); ++at)
    if (files[at] != "-") inputs[tensors[at]["name"]] = read_input(tensors[at], files[at]);
  return inputs;
}

std::string dtype_of(ONNXTensorElementDataType code) {
  for (const auto& [name, type] : element_types)
    if (type == code) return name;
  throw Error("only a tensor of numbers has a raw form");
}

void write_output(const std::string& name, const Ort::Value& value, const fs::path& folder) {
  static int written = 0;
  const auto info = value.GetTensorTypeAndShapeInfo();
  const json line = {{"name", name}, {"dtype", dtype_of(info.GetElementType())}, {"shape", info.GetShape()}};
  const fs::path path = folder / ("output_" + std::to_string(written++) + ".bin");
  fs::create_directories(folder);
  if (!std::ofstream(path, std::ios::binary).write(value.GetTensorData<char>(), value.GetTensorSizeInBytes()).flush())
    throw Error("can't write " + path.string());
  std::cout << line << "\n";
}

void run_bundle(Ort::Env& env, const fs::path& folder, const std::vector<Files>& steps, const fs::path& out) {
  Bundle bundle(env, folder);
  std::vector<json> tensors(bundle.plan().at("inputs").size());
  for (const json& tensor : bundle.plan().at("tensors"))
    if (tensor["role"] == "input") tensors.at(-tensor["index"].get<int>() - 1) = tensor;
  Values state;
  for (const Files& files : steps) {
    const Values inputs = read_inputs(tensors, files);
    const Values outputs = steps.size() == 1 ? bundle.run(inputs) : bundle.run(inputs, state);
    for (const std::string name : bundle.plan().at("outputs"))
      if (outputs.count(name)) write_output(name, *outputs.at(name), out);
  }
}

void run_export(Ort::Env& env, const fs::path& session_file, const Files& files, const fs::path& out) {
  Ort::Session session = open_export(env, session_file);
  std::vector<json> tensors;
  for (const std::string& name : session.GetInputNames()) {
    const auto type = session.GetInputTypeInfo(tensors.size());
    if (type.GetONNXType() != ONNX_TYPE_TENSOR) throw Error(name + " is no tensor, so it has no raw form");
    const auto info = type.GetTensorTypeAndShapeInfo();
    tensors.push_back(
        {{"name", name}, {"kind", "tensor"}, {"dtype", dtype_of(info.GetElementType())}, {"shape", info.GetShape()}});
  }
  const Values outputs = run_session(session, read_inputs(tensors, files));
  for (const std::string& name : session.GetOutputNames()) write_output(name, *outputs.at(name), out);
}

int main(int count, char** words) try {
  if (count < 3)
    throw Error(
        "usage: run_bundle BUNDLE_DIR|NAME.session.json OUT_DIR [--plug-in PROVIDER=LIBRARY]... "
        "[INPUT.bin[@SHAPE]]...");
  setenv("ORT_DISABLE_TELEMETRY", "1", /*overwrite=*/0);
  Ort::Env env(ORT_LOGGING_LEVEL_ERROR);
  std::vector<Files> steps(1);
  for (int at = 3; at < count; ++at) {
    const std::string word = words[at];
    if (word == "--plug-in") {
      const std::string plug_in = ++at < count ? words[at] : "";
      const size_t equals = plug_in.find('=');
      if (equals == std::string::npos) throw Error("write --plug-in PROVIDER=LIBRARY");
      env.RegisterExecutionProviderLibrary(plug_in.substr(0, equals).c_str(),
                                           fs::absolute(plug_in.substr(equals + 1)).native());
    } else if (word == "--then") {
      steps.emplace_back();
    } else {
      steps.back().push_back(word);
    }
  }
  if (fs::is_directory(words[1]))
    run_bundle(env, words[1], steps, words[2]);
  else if (steps.size() == 1)
    run_export(env, words[1], steps[0], words[2]);
  else
    throw Error("--then needs a bundle");
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << "\n";
  return 2;
}
