"""Where C-like languages differ."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class CSyntax:
    """The defaults are C99 with GCC's vector types, for work items of one thread."""

    preamble: str = "#include <math.h>"
    kernel: str = (
        "void phi_kernel(long long items, const void *packed, {buffers}) {{\n"
        "Arguments a = *(const Arguments *)packed;\n"
        "for (long long item = 0; item < items; item++) {{\n{body}\n}}\n}}"
    )
    """The entry point. `{body}` needs `a`, of type `Arguments`, and the work `item`'s number. In a
    group it also needs the thread's `lane`. `{pointers}` lists `pointers[i]` for each buffer."""
    function: str = "static inline"
    """What precedes a helper function."""
    memory: str = ""
    """What precedes a pointer to device memory."""
    int64: str = "long long"
    float_suffix: str = "f"
    """What turns `sin` into the float32 function."""
    vector: str = "typedef {scalar} {name} __attribute__((vector_size({bytes})));"
    """Declares a vector of `{lanes}` lanes. Empty if the language has none."""
    simd: str = ""
    """A line before each loop whose iterations are independent."""
    missing: frozenset[str] = frozenset()
    """Intrinsics that the maths library lacks, such as "lgamma". They are spelled out."""
    shuffle: str = ""
    """The vector of the `{lanes}` of `{first}` and `{second}`. It makes transpositions fast."""
    prefetch: str = ""
    """Asks for the cache line at `{address}`."""
    multiply_add: str = "a * b + c"
    """The fastest float32 form of this, whether it rounds once or twice."""
    contract: str = ""
    """The first line of a kernel in which the compiler may fuse multiplications with additions."""
    tiny: str = ""
    """The first line of a kernel that is not worth optimizing."""
    shared: str = ""
    """What precedes an array that a group's threads share."""
    barrier: str = ""
    """Waits for a group's threads, and for their accesses to shared and device memory."""
    compare_and_swap: str = ""
    """Atomically stores `{desired}` at `{address}` if `{expected}` is there, and gives what was
    there. The integers have `{bits}` bits."""
    print_function: str = ""
    """The name of `printf`, if the device can print."""
