// Compiles the kernels for one ISA variant. isa_variants.h includes this file at the end of each variant's namespace.
#include "vectors.h"
#include "matmul.h"
#include "attention.h"
#include "linear_attention.h"
#include "logits.h"

constexpr Kernels KERNELS = {NAME, is_supported, quantize_row, multiply_panels, dot_floats, normalize, apply_gates, activate_pairs, store_head, attend, replay_head, walk_head, cap_logits, find_top, logsumexp};
