// Included at the end of each processor family's namespace.
#include "vectors.h"
#include "product.h"
#include "attention.h"

constexpr Kernels KERNELS = {NAME, is_supported, quantize_row, multiply_panel, dot_floats, store_head, attend};
