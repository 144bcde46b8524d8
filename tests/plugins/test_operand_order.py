"""Compares the asm statements in ptx.cuh with CuTe's. The simulated GPU replaces them, so it cannot check them."""

import re

import cute
import pytest

from treespec_trt import compiler

PTX = (compiler._KERNELS / "ptx.cuh").read_text()


def first_statement(source):
    """Return the first asm statement's opcode, and its operands with `constraint:expression` in place of each %n."""
    text, operands = re.search(r'asm volatile ?\(((?:\s*"[^"]*")+)\s*:(.*?)\);', source, re.DOTALL).groups()
    opcode, template = re.match(r"([\w.:]+)(.*);", "".join(re.findall('"([^"]*)"', text))).groups()
    bound = re.findall(r'"[=+]?(\w)"\(((?:[^()]|\([^()]*\))*)\)', operands)
    return opcode, re.sub(r"%(\d+)", lambda number: ":".join(bound[int(number[1])]), template).replace(" ", "")


def rename_operands(operands, names):
    return re.sub(r"(?<=:)[^,}\]\[]+(\[\d\])?", lambda expression: names[expression[0]], operands)


def our_instruction(wrapper, ptx):
    """Return a wrapper's opcode and operands. Each register is named by its index among the wrapper's parameters."""
    source = ptx[ptx.index(f" {wrapper}(") :]
    names = []
    for parameter in source[source.index("(") + 1 : source.index(") {")].split(","):
        if array := re.search(r"\(&(\w+)\)\[(\d)\]", parameter):
            names += [f"{array[1]}[{index}]" for index in range(int(array[2]))]
        else:
            names.append(parameter.split()[-1])
    places = {name: str(place) for place, name in enumerate(names)}
    opcode, operands = first_statement(source)
    return opcode, rename_operands(operands, places | {f"shared_address({name})": "address" for name in names})


def cute_instruction(wrapper):
    """Return the opcode and operands of CuTe's function. Our wrappers add in place, so its c and d count as one."""
    source = cute.source_from(cute.INSTRUCTIONS[wrapper])
    names = re.findall(r"& *(\w+\d)\b", re.search(r"\b(?:fma|copy)\((.*?)\)", source, re.DOTALL)[1])
    places = {name: str(names.index(re.sub("^c", "d", name))) for name in names}
    opcode, operands = first_statement(source)
    return opcode, rename_operands(operands, places | {"smem_int_ptr": "address"})


def agrees(wrapper, ptx):
    (opcode, operands), (cute_opcode, cute_operands) = our_instruction(wrapper, ptx), cute_instruction(wrapper)
    # The order of an mma's qualifiers says which operand each describes. For ldmatrix the order has no meaning.
    arrange = list if opcode.startswith("mma") else sorted
    return operands == cute_operands and arrange(opcode.split(".")) == arrange(cute_opcode.split("."))


@pytest.mark.parametrize("wrapper", cute.INSTRUCTIONS)
def test_a_wrapper_has_cutes_opcode_and_order_of_operands(wrapper):
    assert agrees(wrapper, PTX), (our_instruction(wrapper, PTX), cute_instruction(wrapper))


def test_the_asynchronous_copy_has_cutes_order_of_operands():
    opcode, operands = first_statement(PTX[PTX.index(" cp_async(") :])
    cute_opcode, cute_operands = first_statement(cute.source_from("SM80_CP_ASYNC_CACHEGLOBAL_ZFILL"))
    names = {"smem_int_ptr": "shared_address(shared)", "gmem_ptr": "__cvta_generic_to_global(global)"}
    names |= {"sizeof(TS)": "16", "src_size": "wanted?16:0"}
    assert opcode == cute_opcode.removesuffix(".L2::128B")  # a hint to prefetch
    # Our wrapper has this constant in the instruction's text.
    assert operands == rename_operands(cute_operands, names).replace("n:", "")


@pytest.mark.parametrize(
    ("wrapper", "right", "wrong"),
    [
        ("mma_m16n8k16_f16", "{%4, %5, %6, %7}", "{%4, %6, %5, %7}"),
        ("mma_m16n8k32_s8", '"r"(b0), "r"(b1)', '"r"(b1), "r"(b0)'),
        ("mma_m16n8k8_f16", "unsigned a0, unsigned a1", "unsigned a1, unsigned a0"),
        ("mma_m8n8k16_s8", "s32.s8.s8.s32", "s32.u8.s8.s32"),
        ("load_transposed_matrices", ".trans", ""),
    ],
)
def test_a_planted_mistake_is_found(wrapper, right, wrong):
    assert right in PTX
    assert not agrees(wrapper, PTX.replace(right, wrong))
