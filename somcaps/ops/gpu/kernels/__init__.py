"""The Triton kernels. They cannot be imported without Triton, so only `launching` does, when it needs one.

Sizes become 64-bit integers as each kernel starts, so no offset overflows. Every address has one writer, so
results repeat bit for bit. No count of samples, children or parents is specialised on, so a small check runs
the very code that a large call does.
"""
