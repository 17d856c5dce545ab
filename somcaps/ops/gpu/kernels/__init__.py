"""The Triton kernels. They cannot be imported without Triton, so only `launching` does, when it needs one.

Sizes become 64-bit integers as each kernel starts, so no offset overflows. Every address has one writer, so
results repeat bit for bit. The batch size is never specialised on, so a new one compiles nothing.
"""
