"""C++ twins of the portable kernels, built for this CPU on first use. Without a compiler the portable ones run."""
