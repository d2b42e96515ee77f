// Opens onnxruntime sessions on the providers that Partita names. Copy it into your app.
// It needs C++17, nlohmann/json and onnxruntime 1.24 or later.
//
//     Ort::Env env;
//     env.RegisterExecutionProviderLibrary("QNNExecutionProvider", "/path/to/libonnxruntime_providers_qnn.so");
//     Ort::Session session = partita::open_export(env, "model.npu.session.json");
//
// A provider's options can name a library to load, so open only files that you would trust as a program.

#pragma once

#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <cctype>
#include <filesystem>
#include <fstream>
#include <map>
#include <nlohmann/json.hpp>
#include <regex>
#include <stdexcept>
#include <string>
#include <unordered_map>
#include <vector>

namespace partita {

using nlohmann::json;
using Options = std::unordered_map<std::string, std::string>;
using Error = std::runtime_error;

inline json read_json(const std::filesystem::path& path) {
  const json read = json::parse(std::ifstream(path), nullptr, /*allow_exceptions=*/false);
  if (!read.is_object()) throw Error(path.string() + " is missing, or is not the JSON file that Partita wrote");
  return read;
}

// "cuda" for "CUDAExecutionProvider". A devices file may have either.
inline std::string short_name(std::string provider) {
  for (char& letter : provider) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return std::regex_replace(provider, std::regex("[_ ]|executionprovider"), "");
}

// The device of a plug-in that the options mean. The options that only choose it are taken out.
inline Ort::ConstEpDevice take_device(const std::vector<Ort::ConstEpDevice>& devices, Options& options) {
  const std::string provider = devices[0].EpName();
  if (short_name(provider) == "qnn") {
    // Its backend says which hardware is meant. Its simulator has only a CPU.
    const auto backend = options.find("backend_type");
    const std::string type = backend == options.end() ? "htp" : backend->second;
    const auto wanted = type == "htp"   ? OrtHardwareDeviceType_NPU
                        : type == "gpu" ? OrtHardwareDeviceType_GPU
                                        : OrtHardwareDeviceType_CPU;
    for (const auto& device : devices)
      if (device.Device().Type() == wanted) return device;
    return devices[0];
  }
  const auto type = options.extract("device_type"), id = options.extract("device_id");
  size_t to_skip = id ? std::stoul(id.mapped()) : 0;
  for (const auto& device : devices) {
    // OpenVINO calls a lone GPU "GPU", and several "GPU.0", "GPU.1" and so on.
    const char* stated = device.EpMetadata().GetValue("ov_device");
    const std::string name = stated ? stated : "";
    const bool is_meant =
        !type || type.mapped() == name || type.mapped() == name + ".0" || name.rfind(type.mapped() + ".", 0) == 0;
    if (is_meant && to_skip-- == 0) return device;
  }
  throw Error(provider + " has no device with that device_id or device_type on this machine");
}

// Adds a provider that is built in, or a plug-in that is registered with `env`. Throws if there is neither.
inline void add_provider(Ort::Env& env, Ort::SessionOptions& session, const std::string& provider, Options options) {
  const std::string wanted = short_name(provider);
  if (wanted == "cpu") return;
  std::vector<Ort::ConstEpDevice> devices;
  for (const auto& device : env.GetEpDevices())
    if (short_name(device.EpName()) == wanted && device.EpMetadata().GetValue("library_path"))
      devices.push_back(device);
  if (!devices.empty()) {
    const auto device = take_device(devices, options);
    session.AppendExecutionProvider_V2(env, {device}, options);
    return;
  }
  const auto names = Ort::GetAvailableProviders();
  const auto name =
      std::find_if(names.begin(), names.end(), [&](const auto& each) { return short_name(each) == wanted; });
  if (name == names.end())
    throw Error("onnxruntime has no provider " + provider +
                ", or no device for it. Register its plug-in, or link a build that has it");
  if (wanted == "cuda") {
    Ort::CUDAProviderOptions cuda;
    cuda.Update(options);
    session.AppendExecutionProvider_CUDA_V2(*cuda);
  } else if (wanted == "tensorrt") {
    Ort::TensorRTProviderOptions tensorrt;
    tensorrt.Update(options);
    session.AppendExecutionProvider_TensorRT_V2(*tensorrt);
  } else {
    session.AppendExecutionProvider(*name, options);
  }
}

inline Ort::SessionOptions session_options(const std::string& level, int threads, const Options& config) {
  static const std::map<std::string, GraphOptimizationLevel> levels = {
      {"disabled", ORT_DISABLE_ALL},     {"none", ORT_DISABLE_ALL}, {"basic", ORT_ENABLE_BASIC},
      {"extended", ORT_ENABLE_EXTENDED}, {"all", ORT_ENABLE_ALL},   {"default", ORT_ENABLE_ALL}};
  Ort::SessionOptions options;
  options.SetGraphOptimizationLevel(levels.at(level)).SetIntraOpNumThreads(threads);
  for (const auto& [key, value] : config) options.AddConfigEntry(key.c_str(), value.c_str());
  return options;
}

// An older onnxruntime would ignore the settings that it doesn't know, and with them the plan.
inline void require_version(const std::string& least) {
  const auto release = [](const std::string& text) {
    return std::pair(std::stoi(text), std::stoi(text.substr(text.find('.') + 1)));
  };
  if (release(Ort::GetVersionString()) < release(least))
    throw Error("the model needs onnxruntime " + least + " or later, and this is " + Ort::GetVersionString());
}

// Opens what `partita export` wrote. Without a variant's name, it is the first model.
inline Ort::Session open_export(Ort::Env& env, const std::filesystem::path& session_file,
                                const std::string& variant = "") {
  const json file = read_json(session_file);
  require_version(file.at("min_onnxruntime"));
  auto options =
      session_options(file.at("graph_optimization_level"), file.at("intra_op_num_threads"), file.at("session_config"));
  for (const json& provider : file.at("providers"))
    add_provider(env, options, provider.at("name"), provider.at("options"));
  for (const json& model : file.at("models"))
    if (variant.empty() || model.at("variant") == variant)
      return Ort::Session(env, (session_file.parent_path() / model.at("file").get<std::string>()).c_str(), options);
  throw Error(session_file.string() + " has no variant " + variant);
}

}  // namespace partita
