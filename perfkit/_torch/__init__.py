"""Every private torch name that perfkit uses, and every branch on torch's version.

Each module has a counterpart in `contracts/`, which checks what perfkit assumes of its names. The names are
aliases, so that hot paths gain no call.
"""
