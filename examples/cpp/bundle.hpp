// Runs a bundle's pieces on the providers that its plan.json names. Copy it into your app, with session.hpp.
//
//     partita::Bundle bundle(env, "bundle");
//     partita::Values outputs = bundle.run({{"x", x}});
//
//     partita::Values state;
//     for (const partita::Values& step : steps) outputs = bundle.run(step, state);
//
// The pieces run one after another, and tensors and state pass through the host's memory.

#pragma once

#include <functional>
#include <iostream>
#include <memory>
#include <set>

#include "session.hpp"

namespace partita {

// A tensor may be both a model output and another piece's input, so values are shared.
using Value = std::shared_ptr<Ort::Value>;
using Values = std::map<std::string, Value>;
using Shape = std::vector<int64_t>;

// The types of which this header can make a tensor. Any type passes between pieces.
inline const std::map<std::string, ONNXTensorElementDataType> element_types = {
    {"float32", ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT},   {"float64", ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE},
    {"float16", ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16}, {"bfloat16", ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16},
    {"int8", ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8},       {"uint8", ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8},
    {"int16", ONNX_TENSOR_ELEMENT_DATA_TYPE_INT16},     {"uint16", ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT16},
    {"int32", ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32},     {"uint32", ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT32},
    {"int64", ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64},     {"uint64", ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT64},
    {"bool", ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL}};

// Zeros of the type of one of the plan's `tensors`.
inline Value zeros(const json& tensor, const Shape& shape) {
  if (tensor.at("kind") != "tensor" || !tensor.at("dtype").is_string() || !element_types.count(tensor.at("dtype")))
    throw Error(tensor.at("name").dump() + " is no tensor of numbers, so your app must make its value");
  const auto type = element_types.at(tensor.at("dtype"));
  auto value = Ort::Value::CreateTensor(Ort::AllocatorWithDefaultOptions(), shape.data(), shape.size(), type);
  std::fill_n(value.GetTensorMutableData<char>(), value.GetTensorSizeInBytes(), 0);
  return std::make_shared<Ort::Value>(std::move(value));
}

// Gives all the session's outputs, in the host's memory.
inline Values run_session(Ort::Session& session, const Values& inputs) {
  Ort::IoBinding binding(session);
  for (const auto& [name, value] : inputs) binding.BindInput(name.c_str(), *value);
  const auto host = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
  for (const std::string& name : session.GetOutputNames()) binding.BindOutput(name.c_str(), host);
  session.Run(Ort::RunOptions(), binding);
  Values outputs;
  auto values = binding.GetOutputValues();
  auto value = values.begin();
  for (const std::string& name : binding.GetOutputNames())
    outputs[name] = std::make_shared<Ort::Value>(std::move(*value++));
  return outputs;
}

struct BundleOptions {
  // More provider options, by the name of a device or of one instance, as --provider-option gives them.
  std::map<std::string, Options> provider_options;
  // Changes each piece's session further, such as to register custom operators.
  std::function<void(Ort::SessionOptions&)> adjust = [](Ort::SessionOptions&) {};
  std::function<void(const std::string&)> warn = [](const std::string& text) {
    std::cerr << "warning: " << text << "\n";
  };
};

// One thread at a time may use it. `env` must outlive it.
class Bundle {
 public:
  Bundle(Ort::Env& env, const std::filesystem::path& folder, BundleOptions options = {})
      : env_(env), folder_(folder), options_(std::move(options)), plan_(read_json(folder / "plan.json")) {
    if (plan_.at("format_version") != 1) throw Error("this header reads plans of format version 1");
    if (plan_.value("cache", json()).is_object())
      throw Error("the plan has a fixed cache, which this header can't feed. Use `partita export --format genai`");
    for (const json& instance : plan_.at("instances"))
      if (is_cpu(instance) && !instance.value("computes_in", json()).empty())
        options_.warn(instance.at("name").dump() + " describes a chip but names no provider, so the CPU stands in");
    const json variants = plan_.value("variants", json::array());
    for (const json& variant : variants.empty() ? json::array({plan_}) : variants) variants_.push_back(load(variant));
  }

  const json& plan() const { return plan_; }

  // Runs one request. The inputs' shapes choose the variant.
  Values run(const Values& inputs) {
    Values state;
    Values outputs = run(inputs, state);
    for (const json& each : plan_.value("state", json::array()))
      if (!each.at("output").is_null()) outputs[each.at("output")] = state.at(each.at("input"));
    return outputs;
  }

  // Runs one step of a sequence, and gives the outputs that are not state. Start with an empty `state`, which then
  // begins as zeros, or put first values into it or into `inputs`. A step that fails leaves it as it was.
  Values run(const Values& inputs, Values& state) {
    Values feed = inputs, next;
    feed.insert(state.begin(), state.end());
    Variant& variant = variant_for(feed);
    const json carried = plan_.value("state", json::array());
    for (const json& each : carried)
      if (!feed.count(each.at("input"))) start(each, variant, feed);
    Values outputs = run_pieces(variant, feed);
    for (const json& each : carried) {
      const std::string input = each.at("input");
      if (!each.at("output").is_null())
        next[input] = outputs.at(each.at("output"));
      else if (feed.count(input))
        next[input] = feed.at(input);
    }
    for (const json& each : carried)
      if (!each.at("output").is_null()) outputs.erase(each.at("output"));
    state = std::move(next);
    return outputs;
  }

 private:
  struct Piece {
    json subgraph, instance;
    Ort::Session session{nullptr}, unoptimized{nullptr};
    std::vector<int> last_reads;  // The indexes that no later piece reads.
    bool is_quantized = false;
  };

  struct Variant {
    std::map<std::string, json> inputs;
    std::vector<Piece> pieces;
  };

  static bool is_cpu(const json& instance) { return short_name(instance.at("runtime").at("provider")) == "cpu"; }

  Variant load(const json& planned) {
    Variant variant;
    std::map<std::string, json> instances;
    for (const json& instance : planned.at("instances")) instances[instance.at("name")] = instance;
    for (const json& subgraph : planned.at("subgraphs")) {
      if (subgraph.at("file").is_null()) throw Error("the plan is of a JSON graph, which has no pieces to run");
      Piece& piece = variant.pieces.emplace_back();
      piece.subgraph = subgraph;
      piece.instance = instances.at(subgraph.at("device"));
      piece.is_quantized = subgraph.value("ops", json()).dump().find("DequantizeLinear") != std::string::npos;
      piece.session = is_cpu(piece.instance) ? open_on_cpu(piece) : open(piece, true);
    }
    for (const json& tensor : planned.at("tensors")) {
      if (tensor.at("role") == "input") variant.inputs[tensor.at("name")] = tensor;
      if (!tensor.at("readers").empty())
        variant.pieces.at(tensor.at("readers").back()).last_reads.push_back(tensor.at("index"));
    }
    return variant;
  }

  Options provider_options(const json& instance) const {
    const json recorded = instance.value("provider_options", json());
    const json stated = instance.at("runtime").value("options", json::object());
    Options options = recorded.is_null() ? stated : recorded;
    // An older plan lacks the options that Partita fills in.
    if (recorded.is_null() && short_name(instance.at("runtime").at("provider")) == "qnn")
      options.insert({{"backend_type", "htp"}, {"offload_graph_io_quantization", "0"}});
    for (const std::string name : {instance.at("device"), instance.at("name")})
      if (const auto given = options_.provider_options.find(name); given != options_.provider_options.end())
        for (const auto& [key, value] : given->second) options[key] = value;
    for (const auto& option : stated.items())
      if (!options.count(option.key()))
        throw Error("the option " + option.key() + " of " + instance.at("name").dump() +
                    " is not known to be harmless, so your app must give it");
    // QNN refuses to be given both.
    if (options.count("backend_path")) options.erase("backend_type");
    return options;
  }

  Ort::Session open(const Piece& piece, bool is_optimized) const {
    const json &runtime = piece.instance.at("runtime"), config = piece.subgraph.value("session_config", json());
    const json threads = runtime.value("threads", json());
    auto options = session_options(is_optimized ? runtime.value("fuser", "default") : "none",
                                   threads.is_null() ? 0 : threads.get<int>(),
                                   config.is_null() ? Options() : config.get<Options>());
    // Each piece has a thread pool, which would take the cores from the next piece if it went on spinning.
    options.AddConfigEntry("session.force_spinning_stop", "1");
    options.AddConfigEntry("session.record_ep_graph_assignment_info", "1");
    options_.adjust(options);
    add_provider(env_, options, runtime.at("provider"), provider_options(piece.instance));
    Ort::Session session(env_, (folder_ / piece.subgraph.at("file").get<std::string>()).c_str(), options);
    if (!is_cpu(piece.instance)) check_assignment(session, piece);
    return session;
  }

  Ort::Session open_on_cpu(const Piece& piece) const {
    // An older plan doesn't say which optimizers would break a piece.
    if (piece.subgraph.value("session_config", json()).is_null()) return open(piece, false);
    try {
      return open(piece, true);
    } catch (const Ort::Exception&) {
      // Some valid pieces, such as int8 ones of opset 21, fail to load once they are optimized.
      return open(piece, false);
    }
  }

  // onnxruntime gives the CPU whatever a provider declines, and says nothing.
  void check_assignment(const Ort::Session& session, const Piece& piece) const {
    const json& runtime = piece.instance.at("runtime");
    std::string declined;
    for (const auto& part : session.GetEpGraphAssignmentInfo())
      if (short_name(part.GetEpName()) != short_name(runtime.at("provider")))
        for (const auto& node : part.GetNodes()) declined += " " + node.GetName() + " (" + node.GetOperatorType() + ")";
    if (declined.empty()) return;
    const std::string fault =
        "the provider " + runtime.at("provider").dump() + " declined nodes of " + piece.subgraph.at("file").dump();
    if (runtime.value("strict", json()) == true) throw Error(fault + ", which runtime.strict forbids:" + declined);
    options_.warn(fault + ", so the CPU stands in:" + declined);
  }

  static bool fits(const Ort::Value& value, const json& sizes) {
    if (!value.IsTensor() || sizes.is_null()) return true;
    const Shape shape = value.GetTensorTypeAndShapeInfo().GetShape();
    const auto is_same = [](int64_t size, const json& planned) { return !planned.is_number() || planned == size; };
    return std::equal(shape.begin(), shape.end(), sizes.begin(), sizes.end(), is_same);
  }

  // The one variant that the feed fits. A piece may have an input's shape built in and never read it, so each is
  // checked.
  Variant& variant_for(const Values& feed) {
    json shapes = json::object();
    for (const auto& [name, value] : feed) {
      if (!variants_[0].inputs.count(name)) throw Error("the plan has no input " + name);
      if (plan_.contains("fixed_values") && plan_["fixed_values"].contains(name))
        throw Error("the pieces have the value of " + name + " built in, so leave it out");
      if (value->IsTensor()) shapes[name] = value->GetTensorTypeAndShapeInfo().GetShape();
    }
    std::vector<Variant*> fitting;
    for (Variant& variant : variants_) {
      const auto fits_it = [&](const auto& input) {
        return fits(*input.second, variant.inputs.at(input.first).at("shape"));
      };
      if (std::all_of(feed.begin(), feed.end(), fits_it)) fitting.push_back(&variant);
    }
    if (fitting.empty()) throw Error("the plan doesn't take the shapes " + shapes.dump());
    for (const auto& [name, tensor] : fitting.front()->inputs)
      if (!feed.count(name) && tensor.at("shape") != fitting.back()->inputs.at(name).at("shape"))
        throw Error("the input " + name + " is missing, and it chooses the variant");
    return *fitting.front();
  }

  // Adds zeros for a state to the feed. An axis that grows starts empty, and the feed's axis of the same name sizes
  // another.
  static void start(const json& state, const Variant& variant, Values& feed) {
    const json& tensor = variant.inputs.at(state.at("input"));
    if (tensor.at("readers").empty()) return;
    const Error unknown("give the first value of the state " + state.at("input").dump());
    if (state.at("output").is_null() || tensor.at("shape").is_null()) throw unknown;
    const std::set<size_t> growing = state.at("growing_axes");
    Shape shape;
    for (const json& size : tensor.at("shape")) {
      shape.push_back(growing.count(shape.size()) ? 0
                      : size.is_number()          ? size.get<int64_t>()
                                                  : size_named(size, variant, feed));
      if (shape.back() < 0) throw unknown;
    }
    feed[state.at("input")] = zeros(tensor, shape);
  }

  // It is -1 if no axis of the feed has that name.
  static int64_t size_named(const json& name, const Variant& variant, const Values& feed) {
    for (const auto& [input, value] : feed) {
      const json& sizes = variant.inputs.at(input).at("shape");
      for (size_t axis = 0; axis < sizes.size(); ++axis)
        if (name.is_string() && sizes[axis] == name && value->IsTensor())
          return value->GetTensorTypeAndShapeInfo().GetShape()[axis];
    }
    return -1;
  }

  Values run_pieces(Variant& variant, const Values& feed) {
    // The model's inputs, under negative indexes, and the tensors between pieces.
    std::map<int, Value> live;
    for (const auto& [name, tensor] : variant.inputs) {
      if (feed.count(name))
        live[tensor.at("index")] = feed.at(name);
      else if (!tensor.at("readers").empty())
        throw Error("the input " + name + " is missing");
    }
    Values outputs;
    for (Piece& piece : variant.pieces) {
      const json &names = piece.subgraph.at("output_names"), &indexes = piece.subgraph.at("output_indexes");
      Values inputs;
      for (size_t at = 0; at < piece.subgraph.at("input_names").size(); ++at)
        inputs[piece.subgraph["input_names"][at]] = live.at(piece.subgraph.at("input_indexes").at(at));
      const Values made = run_session(session_for(piece, inputs), inputs);
      for (size_t at = 0; at < names.size(); ++at) {
        const int index = indexes.at(at);
        (index < 0 ? outputs[plan_.at("outputs").at(-index - 1)] : live[index]) = made.at(names[at]);
      }
      for (const int index : piece.last_reads) live.erase(index);
    }
    return outputs;
  }

  // The CPU's fused integer kernels crash on some empty operands, and give wrong results on others.
  Ort::Session& session_for(Piece& piece, const Values& inputs) {
    const auto is_empty = [](const auto& input) {
      return input.second->IsTensor() && input.second->GetTensorTypeAndShapeInfo().GetElementCount() == 0;
    };
    if (!piece.is_quantized || !is_cpu(piece.instance) || std::none_of(inputs.begin(), inputs.end(), is_empty))
      return piece.session;
    if (!piece.unoptimized) piece.unoptimized = open(piece, false);
    return piece.unoptimized;
  }

  Ort::Env& env_;
  std::filesystem::path folder_;
  BundleOptions options_;
  json plan_;
  std::vector<Variant> variants_;
};

}  // namespace partita
