"""Questions and requests that any process may put to the kernel or the NVIDIA driver."""
