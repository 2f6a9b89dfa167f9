"""Triton kernels for latent reward steering. `layout` needs only torch; the others need Triton."""
