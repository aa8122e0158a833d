"""The quantization kernels: in torch operations, in native code for the CPU, and in Triton."""
