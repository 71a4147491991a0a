"""The arithmetic: attention over ranges, the head in chunks, matrix multiplications and a model's common layers.

`table.py` lists each operation's portable, CPU and GPU code, and `dispatch.py` chooses between them.
"""
