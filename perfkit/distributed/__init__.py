"""How ranks exchange objects and tensors, agree, and fail together."""
