// From a bundle's matrix, which is signed integers row by row with fp16 scales, to the layout in jobs.h.
#pragma once
#include "jobs.h"

// Four nibbles, each into the lower half of a byte.
inline uint32_t spread(uint32_t nibbles) {
    nibbles = (nibbles | nibbles << 8) & 0x00FF00FF;
    return (nibbles | nibbles << 4) & 0x0F0F0F0F;
}

// `scales` are [outputs, inputs / span]. The last panel is filled up with the last output.
template <int BITS>
void pack_panels(const uint8_t* integers, const uint16_t* scales, int outputs, int inputs, int span, uint8_t* packed) {
    constexpr int STEPS = BLOCK * BITS / 32;
    for (int first = 0; first < outputs; first += PANEL) {
        for (int input = 0; input < inputs; input += BLOCK, packed += block_bytes(BITS)) {
            uint32_t words[STEPS * PANEL];
            uint16_t block_scales[PANEL];
            for (int column = 0; column < PANEL; ++column) {
                const size_t at = size_t(least(first + column, outputs - 1)) * inputs + input;
                for (int step = 0; step < STEPS; ++step) memcpy(&words[(word_offset(BITS, step, column) - sizeof block_scales) / 4], integers + at * BITS / 8 + 4 * step, 4);
                block_scales[column] = scales[size_t(least(first + column, outputs - 1)) * (inputs / span) + input / span];
            }
            for (uint32_t& word : words) word = BITS == 4 ? (spread(word & 0xFFFF) | spread(word >> 16) << 4) ^ 0x88888888 : word ^ 0x80808080;
            memcpy(packed, block_scales, sizeof block_scales);
            memcpy(packed + sizeof block_scales, words, sizeof words);
        }
    }
}
