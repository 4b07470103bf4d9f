"""Kernels for the blocks of transformers and ConvNeXts, on x86 processors with AVX2 or AVX-512.

Each file of Python makes one of torch's calls from the C++ of the same name, and returns None for
a call that it does not understand in full. `mode` puts them in torch's place during a pass.
"""
