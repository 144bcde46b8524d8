// Converts a matrix from a bundle's layout (integers in row-major order, with scales and minima) to that of jobs.h.
#pragma once
#include "jobs.h"

// Moves each of four nibbles into the lower half of a byte of its own.
inline uint32_t spread_nibbles(uint32_t nibbles) {
    nibbles = (nibbles | nibbles << 8) & 0x00FF00FF;
    return (nibbles | nibbles << 4) & 0x0F0F0F0F;
}

// Packs a whole matrix. `scales` and any `minima` are [outputs, inputs / inputs_per_scale]. If the outputs do not fill
// the last panel, it is padded with copies of the last output. The template recurses until F is `format`.
template <int F = FORMAT_COUNT - 1>
void pack_panels(int format, const uint8_t* integers, const uint8_t* scales, const uint8_t* minima, int outputs, int inputs, int inputs_per_scale, uint8_t* packed) {
    if constexpr (F > 0) {
        if (format < F) return pack_panels<F - 1>(format, integers, scales, minima, outputs, inputs, inputs_per_scale, packed);
    }
    constexpr BlockFormat FORMAT = FORMATS[F];
    constexpr int STEPS = FORMAT.block * FORMAT.bits / 32, SCALE_BYTES = FORMAT.is_mxfp4 ? 1 : 2;
    constexpr uint32_t OFFSETS = FORMAT.has_minima || FORMAT.is_mxfp4 ? 0 : FORMAT.bits == 4 ? 0x88888888 : 0x80808080;
    for (int first = 0; first < outputs; first += PANEL) {
        for (int input = 0; input < inputs; input += FORMAT.block, packed += FORMAT.block_bytes()) {
            uint32_t words[STEPS * PANEL];
            uint8_t header[2][PANEL][SCALE_BYTES];
            for (int column = 0; column < PANEL; ++column) {
                const size_t output = min_of(first + column, outputs - 1), scale = output * (inputs / inputs_per_scale) + input / inputs_per_scale;
                const uint8_t* own = integers + (output * inputs + input) * FORMAT.bits / 8;
                for (int step = 0; step < STEPS; ++step) memcpy(&words[FORMAT.word_offset(step, column) / 4], own + 4 * step, 4);
                memcpy(header[0][column], scales + scale * SCALE_BYTES, SCALE_BYTES);
                if (FORMAT.has_minima) memcpy(header[1][column], minima + scale * SCALE_BYTES, SCALE_BYTES);
            }
            for (uint32_t& word : words) word = (FORMAT.bits == 4 ? spread_nibbles(word & 0xFFFF) | spread_nibbles(word >> 16) << 4 : word) ^ OFFSETS;
            memcpy(packed, header, FORMAT.header_bytes());
            memcpy(packed + FORMAT.header_bytes(), words, sizeof words);
        }
    }
}
