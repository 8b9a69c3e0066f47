"""Recomputes ATen ops below autograd."""
