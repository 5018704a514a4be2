"""PTX really runs, and its accesses are checked."""

import ctypes

import numpy as np
import pytest
import stand_in
from cuda_driver import refused, view

# Thread x of block y stores {values[y] + x, min(-x, -2) >> 1} at out[4 * y + x], unless x is 3.
KERNEL = """
.version 6.0
.target sm_60
.address_size 64
.visible .entry spread(.param .u64 out, .param .align 4 .b8 values[8])
{
    .reg .pred %skip;
    .reg .u32 %x, %y, %value, %r<2>;
    .reg .u64 %at;
    mov.u32 %x, %tid.x;
    setp.lt.u32 %skip, %x, 3;
    @!%skip bra END;
    mov.u32 %y, %ctaid.y;
    mov.u64 %at, values;
    mad.wide.u32 %at, %y, 4, %at;
    ld.param.u32 %value, [%at];
    add.u32 %value, %value, %x;
    sub.s32 %r0, 0, %x;
    min.s32 %r0, %r0, -2;
    shr.s32 %r0, %r0, 1;
    mad.lo.u32 %r1, %y, 4, %x;
    ld.param.u64 %at, [out];
    mad.wide.u32 %at, %r1, 8, %at;
    st.global.v2.u32 [%at], {%value, %r0};
END:
    ret;
}
"""


def spread(cuda, address):
    stream, values = cuda.stream(), (ctypes.c_uint32 * 2)(10, 20)
    parameters = [ctypes.c_uint64(address), values]
    cuda.launch(cuda.kernel(KERNEL, "spread"), stream, parameters, (1, 2, 1), (4, 1, 1))
    values[0] = 0  # the launch has copied its parameters
    cuda.finish(stream)


@pytest.mark.parametrize("allocate", ["device_memory", "host_memory"])
def test_a_kernel_computes_in_device_and_in_registered_memory(cuda, allocate):
    spread(cuda, address := getattr(cuda, allocate)())
    assert view(address, 64).view(np.int32).reshape(2, 4, 2).tolist() == [
        [[10, -1], [11, -1], [12, -1], [0, 0]],
        [[20, -1], [21, -1], [22, -1], [0, 0]],
    ]


@pytest.mark.parametrize(
    "place", [lambda cuda: cuda.host_memory(registered=False), lambda cuda: cuda.device_memory(52)]
)
def test_a_kernel_faults_on_pageable_memory_and_past_an_allocation(cuda, place):
    with refused("ILLEGAL_ADDRESS"):
        spread(cuda, place(cuda))
    assert len(stand_in.take_violations()) == 1


def test_a_kernel_faults_on_a_misaligned_vector(cuda):
    with refused("MISALIGNED_ADDRESS"):
        spread(cuda, cuda.device_memory() + 4)


@pytest.mark.parametrize(
    ("instruction", "message"), [("add.u64", "Arguments mismatch"), ("mul.hi.u32", "mul.hi")]
)
def test_invalid_or_untranslated_ptx_is_refused_with_a_reason(cuda, capfd, instruction, message):
    with refused("INVALID_PTX"):
        cuda.kernel(KERNEL.replace("add.u32", instruction), "spread")
    assert message in capfd.readouterr().err
