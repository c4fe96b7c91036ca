"""The fused model's arithmetic: in torch, for CPUs and for GPUs."""
