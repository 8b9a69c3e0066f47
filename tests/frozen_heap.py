"""Imported last, it spares the garbage collector the libraries' millions of objects."""

import gc

gc.freeze()
