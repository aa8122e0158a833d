"""Lets the last of several programs know that it is the last, so that it can add up their parts.

It adds them in a fixed order, so the result is the same from run to run. The counter needs no
launch to clear it, and no memory that outlives the call: a word counts only while its upper 56 bits
hold a mark, whatever it held before is taken as zero, and the last program erases the mark. So
streams, threads and CUDA graphs share nothing.
"""

import triton
import triton.language as tl

_MARK = tl.constexpr(0x5D1C_E7A9_3B64_F200)  # Arbitrary. No ordinary data holds it.


@triton.jit
def is_last(counter: tl.tensor, programs: tl.tensor) -> tl.tensor:
    """Counts this program in, and returns whether it is the last of `programs` to arrive.

    Call it once this program's part is stored. `counter` points to 8 bytes of any content.
    """
    counter = counter.to(tl.pointer_type(tl.int64))
    zero = tl.full((), 0, tl.int64)
    mark = tl.full((), _MARK, tl.int64)
    tl.debug_barrier()  # Every thread of this program has stored its share.
    # The counter is uninitialized memory. Once in use, it holds `mark` plus the arrivals so far.
    # So the first program has to replace its content, zero or anything else, with `mark`.
    old_content = tl.atomic_cas(counter, zero, mark)
    # The low byte is the count, so the shifts compare only the 56 bits of the mark.
    holds_other_data = (old_content != 0) & (old_content >> 8 != mark >> 8)
    if holds_other_data:
        # If another program has put the mark there since, this changes nothing.
        tl.atomic_cas(counter, old_content, mark)
    # `atomic_add` returns the old content, which counts the programs that came earlier.
    is_last_to_arrive = tl.atomic_add(counter, 1) == mark + programs - 1
    if is_last_to_arrive:
        tl.store(counter, zero)
    return is_last_to_arrive
