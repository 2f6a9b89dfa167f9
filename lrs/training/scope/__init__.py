"""Training the gate that tells a bundle's own kind of request from all others."""
