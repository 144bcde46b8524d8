// Prints, as JSON, where CuTe says that each lane's values lie in the operands of the warp-wide instructions.
#include <cstdio>

#include <cute/atom/mma_traits_sm75.hpp>
#include <cute/atom/mma_traits_sm80.hpp>
#include <cute/atom/copy_traits_sm75.hpp>

using namespace cute;

// Prints a table of [lanes, values].
template <typename ThreadValueLayout>
void print_table(const char* name, ThreadValueLayout layout) {
    std::printf(", \"%s\": [", name);
    for (int lane = 0; lane < size<0>(layout); ++lane) {
        std::printf(lane ? ", [" : "[");
        for (int value = 0; value < size<1>(layout); ++value) std::printf(value ? ", %d" : "%d", int(layout(lane, value)));
        std::printf("]");
    }
    std::printf("]");
}

// The tables give indices into a [m, k], b [n, k] and c [m, n], in column-major order.
template <typename Instruction>
void print_mma(const char* name) {
    using Traits = MMA_Traits<Instruction>;
    const typename Traits::Shape_MNK sizes;
    std::printf("{\"name\": \"%s\", \"shape\": [%d, %d, %d]", name, int(get<0>(sizes)), int(get<1>(sizes)), int(get<2>(sizes)));
    print_table("a", typename Traits::ALayout{});
    print_table("b", typename Traits::BLayout{});
    print_table("c", typename Traits::CLayout{});
    std::printf("}\n");
}

// The tables give the indices of the bits that each lane points at, and of those that it receives.
template <typename Instruction>
void print_copy(const char* name) {
    std::printf("{\"name\": \"%s\"", name);
    print_table("source", typename Copy_Traits<Instruction>::SrcLayout{});
    print_table("destination", typename Copy_Traits<Instruction>::DstLayout{});
    std::printf("}\n");
}

#define PRINT(kind, Instruction) print_##kind<Instruction>(#Instruction)

int main() {
    PRINT(mma, SM80_16x8x16_F32F16F16F32_TN);
    PRINT(mma, SM75_16x8x8_F32F16F16F32_TN);
    PRINT(mma, SM80_16x8x32_S32S8S8S32_TN);
    PRINT(mma, SM75_8x8x16_S32S8S8S32_TN);
    PRINT(copy, SM75_U32x4_LDSM_N);
    PRINT(copy, SM75_U16x8_LDSM_T);
}
