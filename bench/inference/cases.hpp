// Inference at batch 1, with random weights.
#pragma once

#include "models.hpp"

namespace bench {

/// A transformer like GPT-2, which gets one more token after `context` others.
struct Decoder {
    std::int64_t layers = 0, width = 0, heads = 0, context = 0;
    bool concatenates = false; ///< its cache of keys and values is not set aside beforehand, but grows by a copy
};

enum class Model : std::uint8_t { ResNet, Decoder, PaddedAttention, LstmStep };

struct Case : Row {
    Model model = Model::ResNet;
    Decoder decoder;
};

inline constexpr std::int64_t vocabulary = 1000, token = 123, classes = 1000;
inline const Sizes image = {1, 3, 224, 224};

/// The channels of each residual block. One that has more than the block before it halves the image.
inline const Sizes resnet_blocks = {64, 64, 128, 128, 256, 256, 512, 512};

/// Of the queries, keys and values. A Bool mask hides the keys from `unpadded` on.
inline const Sizes attended = {1, 8, 256, 64};
inline constexpr std::int64_t unpadded = 200;

inline constexpr std::int64_t lstm_inputs = 8, lstm_units = 24;

inline std::vector<Case> cases() {
    std::vector<Case> rows = on_one_and_two_threads<Case>(
        {{{"ResNet-18"}, Model::ResNet, {}},
         {{"token 129, 4 layers of width 128"}, Model::Decoder, {4, 128, 4, 128}},
         {{"token 257, 4 layers of width 256, concat"}, Model::Decoder, {4, 256, 4, 256, true}},
         {{"token 513, 4 layers of width 768"}, Model::Decoder, {4, 768, 12, 512}},
         {{"attention, 256 tokens with padding"}, Model::PaddedAttention, {}}});
    rows.push_back({{"one step of an LSTM of 24 units"}, Model::LstmStep, {}});
    return rows;
}

} // namespace bench
