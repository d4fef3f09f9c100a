"""Other libraries' names and signatures, on moelab's gates and kernels."""
