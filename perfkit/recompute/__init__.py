"""Traces a step, and recomputes its ATen ops below autograd."""
