"""What the processor can run. Built for the baseline, so importing it never traps."""

from bpfast.engine.platform.simd cimport has_avx2, has_avx512, has_bfloat16


def supported_targets():
    """The instruction sets that processor and operating system support, slowest first."""
    targets = ["baseline"]
    if has_avx2():
        targets.append("avx2")
        if has_avx512():
            targets.append("avx512")
            if has_bfloat16():
                targets.append("avx512_bf16")
    return targets
