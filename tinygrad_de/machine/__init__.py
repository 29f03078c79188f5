"""The processor as native code sees it: LLVM, the threads, and the BLAS that runs on them."""
