// What ONNX Runtime's contenders share: a graph is written in memory as an ONNX file, optimized in full, and run on
// inputs and outputs that are bound beforehand.
#pragma once

#include "contender.hpp"

#include <map>
#include <memory>
#include <onnxruntime_cxx_api.h>

namespace bench {

/// The two kinds of field in Protocol Buffers that we need. A message is its fields one after another, and their
/// numbers are those of onnx.proto.
namespace proto {

inline std::string varint(std::uint64_t value) {
    return value < 128 ? std::string(1, char(value)) : char(value | 128) + varint(value >> 7);
}
inline std::string field(int number, std::int64_t value) { return varint(number << 3) + varint(value); }
inline std::string field(int number, const std::string& bytes) {
    return varint(number << 3 | 2) + varint(bytes.size()) + bytes;
}
inline std::string field(int number, const Sizes& values) {
    std::string fields;
    for (const std::int64_t value : values) fields += field(number, value);
    return fields;
}

} // namespace proto

/// An attribute of a node: a name, a value, and the code of the value's type.
struct Attribute {
    std::string message;

    Attribute(const std::string& name, std::int64_t value)
        : message(proto::field(1, name) + proto::field(3, value) + proto::field(20, 2)) {}
    Attribute(const std::string& name, const Sizes& values)
        : message(proto::field(1, name) + proto::field(8, values) + proto::field(20, 7)) {}
    Attribute(const std::string& name, const std::string& text)
        : message(proto::field(1, name) + proto::field(4, text) + proto::field(20, 3)) {}
};

/// Of a value in a graph. An empty one leaves out an optional operand.
using Name = std::string;

class Graph {
public:
    explicit Graph(const Row& row) : threads_(row.threads), is_f64_(row.is_f64) {}

    template <class T>
    Name input(const std::vector<T>& values, const Sizes& sizes) {
        const Name name = new_name();
        std::string shape;
        for (const std::int64_t size : sizes) shape += proto::field(1, proto::field(1, size));
        const std::string type = proto::field(1, Ort::TypeToTensorType<T>::type) + proto::field(2, shape);
        fields_ += proto::field(11, proto::field(1, name) + proto::field(2, proto::field(1, type)));
        Ort::Value tensor = Ort::Value::CreateTensor<T>(Ort::AllocatorWithDefaultOptions(), sizes.data(), sizes.size());
        std::copy(values.begin(), values.end(), tensor.GetTensorMutableData<T>());
        state_->inputs.emplace(name, std::move(tensor));
        return name;
    }

    Name random_input(const Sizes& sizes, unsigned seed, float low = -1, float high = 1) {
        return is_f64_ ? input(uniform<double>(numel(sizes), seed, low, high), sizes)
                       : input(uniform<float>(numel(sizes), seed, low, high), sizes);
    }

    /// An initializer, which ONNX Runtime may fold and pack before it is timed.
    template <class T>
    Name constant(const std::vector<T>& values, const Sizes& sizes) {
        const Name name = new_name();
        const std::string bytes(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T));
        fields_ += proto::field(5, proto::field(1, sizes) + proto::field(2, Ort::TypeToTensorType<T>::type) +
                                       proto::field(8, name) + proto::field(9, bytes));
        return name;
    }

    Name list(const Sizes& values) { return constant(values, {std::int64_t(values.size())}); }

    Name operator()(const std::string& type, const std::vector<Name>& operands,
                    const std::vector<Attribute>& attributes = {}) {
        return node("", type, operands, attributes, 1)[0];
    }

    std::vector<Name> node(const std::string& domain, const std::string& type, const std::vector<Name>& operands,
                           const std::vector<Attribute>& attributes, std::size_t result_count) {
        std::string message = proto::field(4, type) + proto::field(7, domain);
        for (const Name& operand : operands) message += proto::field(1, operand);
        for (const Attribute& attribute : attributes) message += proto::field(5, attribute.message);
        std::vector<Name> results(result_count);
        for (Name& result : results) message += proto::field(2, result = new_name());
        fields_ += proto::field(1, message);
        return results;
    }

    /// Makes a value an output of the graph. It is written over the input `in_place_of`, if there is one.
    void keep(const Name& name, const Name& in_place_of = "") {
        fields_ += proto::field(12, proto::field(1, name));
        outputs_.emplace(name, in_place_of);
    }

    Job job(const Name& result) {
        keep(result);
        const auto opset = [](const std::string& domain, int version) {
            return proto::field(8, proto::field(1, domain) + proto::field(2, version));
        };
        const std::string model = proto::field(1, 10) + opset("", 21) + opset("com.microsoft", 1) +
                                  proto::field(7, proto::field(2, "row") + fields_);
        static const Ort::Env environment(ORT_LOGGING_LEVEL_ERROR);
        Ort::SessionOptions options;
        options.SetGraphOptimizationLevel(ORT_ENABLE_ALL).SetIntraOpNumThreads(threads_);
        const std::shared_ptr<State> state = state_;
        state->session = Ort::Session(environment, model.data(), model.size(), options);
        Ort::IoBinding& binding = state->binding = Ort::IoBinding(state->session);
        for (const auto& [name, tensor] : state->inputs) binding.BindInput(name.c_str(), tensor);
        const Ort::MemoryInfo memory = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
        std::size_t position = 0;
        for (const auto& [name, in_place_of] : outputs_) {
            if (in_place_of.empty()) binding.BindOutput(name.c_str(), memory);
            else binding.BindOutput(name.c_str(), state->inputs.at(in_place_of));
            position += name < result;
        }
        // The first run allocates the outputs, and the binding then keeps them for all later runs.
        const auto run = [state] { state->session.Run(state->options, state->binding); };
        run();
        return {run, [=] { return run(), values_of(state->binding.GetOutputValues()[position]); }};
    }

private:
    struct State {
        std::map<Name, Ort::Value> inputs;
        Ort::Session session{nullptr};
        Ort::IoBinding binding{nullptr};
        Ort::RunOptions options;
    };

    static Values values_of(const Ort::Value& tensor) {
        const Ort::TensorTypeAndShapeInfo info = tensor.GetTensorTypeAndShapeInfo();
        const auto copy = [&](const auto* data) { return Values(data, data + info.GetElementCount()); };
        switch (info.GetElementType()) {
        case ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL: return copy(tensor.GetTensorData<bool>());
        case ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64: return copy(tensor.GetTensorData<std::int64_t>());
        case ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE: return copy(tensor.GetTensorData<double>());
        default: return copy(tensor.GetTensorData<float>());
        }
    }

    Name new_name() { return "v" + std::to_string(name_count_++); }

    int threads_, name_count_ = 0;
    bool is_f64_;
    std::string fields_;
    std::map<Name, Name> outputs_;
    std::shared_ptr<State> state_ = std::make_shared<State>();
};

/// `build` adds a row's nodes and names its result, or nothing if ONNX Runtime has no way.
template <class Case>
int serve_onnxruntime(const std::vector<Case>& cases, Name (*build)(Graph&, const Case&)) {
    return serve("ONNX Runtime " + Ort::GetVersionString(), cases, [=](const Case& row) {
        Graph graph(row);
        const Name result = build(graph, row);
        return result.empty() ? Job{} : graph.job(result);
    });
}

} // namespace bench
