"""Our attention against PyTorch's best, on real models' shapes."""
