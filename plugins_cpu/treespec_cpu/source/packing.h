// Converts a matrix from a bundle's layout (signed integers in row-major order, with fp16 scales) to that of jobs.h.
#pragma once
#include "jobs.h"

// Moves each of four nibbles into the lower half of a byte of its own.
inline uint32_t spread_nibbles(uint32_t nibbles) {
    nibbles = (nibbles | nibbles << 8) & 0x00FF00FF;
    return (nibbles | nibbles << 4) & 0x0F0F0F0F;
}

// Packs a whole matrix. `scales` is [outputs, inputs / inputs_per_scale]. If the outputs do not fill the last panel, it
// is padded with copies of the last output.
template <int BITS>
void pack_panels(const uint8_t* integers, const uint16_t* scales, int outputs, int inputs, int inputs_per_scale, uint8_t* packed) {
    constexpr int STEPS = BLOCK * BITS / 32;
    for (int first = 0; first < outputs; first += PANEL) {
        for (int input = 0; input < inputs; input += BLOCK, packed += block_bytes(BITS)) {
            uint32_t words[STEPS * PANEL];
            uint16_t block_scales[PANEL];
            for (int column = 0; column < PANEL; ++column) {
                const size_t at = size_t(min_of(first + column, outputs - 1)) * inputs + input;
                for (int step = 0; step < STEPS; ++step) memcpy(&words[(word_offset(BITS, step, column) - sizeof block_scales) / 4], integers + at * BITS / 8 + 4 * step, 4);
                block_scales[column] = scales[size_t(min_of(first + column, outputs - 1)) * (inputs / inputs_per_scale) + input / inputs_per_scale];
            }
            for (uint32_t& word : words) word = BITS == 4 ? (spread_nibbles(word & 0xFFFF) | spread_nibbles(word >> 16) << 4) ^ 0x88888888 : word ^ 0x80808080;
            memcpy(packed, block_scales, sizeof block_scales);
            memcpy(packed + sizeof block_scales, words, sizeof words);
        }
    }
}
